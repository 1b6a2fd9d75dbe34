"""What forgetting rare values costs: python benchmarks/rare_values.py DATA LABEL

It scores `auto`, capped at 300 steps, on the tables whose levels and words are mostly rare. LABEL
names the installed code in results/rare_values.jsonl, so that two commits can be compared.
"""

import sys
import time
import warnings

import pandas as pd
from business_tables import error_of, split_business_table
from common import add_missing
from sklearn.metrics import log_loss
from tables import REGRESSION

import keras_boostres as kb

TABLES = ["amazon_employee_access", "reviews", "employee_salaries", "midwest_survey"]
SEEDS, MAX_STEPS = range(3), 300


def measure(code, table, seed):
    train, test, y_train, y_test = split_business_table(sys.argv[1], table, seed)
    kind = kb.BoostResRegressor if table in REGRESSION else kb.BoostResClassifier
    start = time.process_time()
    fitted = kind(max_steps=MAX_STEPS).fit(train, y_train)
    seconds = round(time.process_time() - start, 1)
    if len(getattr(fitted, "classes_", ())) > 2:
        return {"cpu_seconds": seconds, "error": log_loss(y_test, fitted.predict_proba(test))}
    return {"cpu_seconds": seconds, "error": error_of(fitted, table, test, y_test)}


warnings.simplefilter("ignore")
cases = [{"code": sys.argv[2], "table": table, "seed": seed} for seed in SEEDS for table in TABLES]
results = pd.DataFrame(add_missing("rare_values", cases, measure))
print(results.groupby(["table", "code"])["error"].agg(["mean", "median"]).to_string())
