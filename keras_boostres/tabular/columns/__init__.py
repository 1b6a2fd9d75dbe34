"""The kinds of column. Each turns raw cells into features, in Python and in an export alike."""

from keras_boostres.tabular.columns.category import Category, Ordinal
from keras_boostres.tabular.columns.column import Column
from keras_boostres.tabular.columns.date import Date
from keras_boostres.tabular.columns.number import Empty, Number
from keras_boostres.tabular.columns.text import Text
from keras_boostres.tabular.columns.time_of_day import TimeOfDay

# A column is of the first kind whose `fit` recognises it. Category takes anything.
KINDS: list[type[Column]] = [Empty, Ordinal, Number, Date, TimeOfDay, Text, Category]
