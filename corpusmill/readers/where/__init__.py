"""The fields that `--where` names, read from each format and put before the condition.

A verdict must depend on its record alone. So no type is inferred from neighbouring records: each value has
its own, and the condition is evaluated once for each group of records whose values have the same types.
"""
