-- Trains a classifier with its preprocessing, then scores raw rows with it.
-- From the repository's root: warpframe -f examples/churn.sql

TRAIN logistic_regression(c => 1.0) INTO churn TARGET y
FROM 'examples/data/train.parquet'
|> CALL standardize()
|> EXTEND x0 * x0 AS q0, x0 / (abs(x2) + 1) AS r, ln(1 + abs(x3)) AS l
|> CALL pca(n_components => 16);

SELECT id, prediction, probability FROM PREDICT(churn, 'examples/data/test.parquet') LIMIT 5;

SELECT * FROM EVALUATE(churn, 'examples/data/test.parquet');
