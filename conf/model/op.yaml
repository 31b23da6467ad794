# An op of torch's own test table, on its samples. Needs model.name= and the package expecttest.
source: op
