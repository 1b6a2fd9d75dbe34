"""Seconds to explain 1,000 rows of the default blend: python benchmarks/explain_speed.py DATA"""

import sys

from business_tables import split_business_table
from common import record, seconds

import keras_boostres as kb

train, test, y, _ = split_business_table(sys.argv[1], "online_shoppers")
fitted = kb.BoostResClassifier().fit(train, y)
first, again = (round(seconds(lambda: fitted.explain(test[:1000])), 1) for _ in range(2))
members = [layer.name for layer in fitted.model_.members]
record("explain_speed", [{"members": members, "seconds": first, "once_compiled": again}])
