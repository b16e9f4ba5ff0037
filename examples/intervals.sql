-- Predicts a range for each week's sales, and not just one number.
-- From the repository's root: warpframe -f examples/intervals.sql

CREATE VIEW sales AS FROM 'examples/data/sales.parquet';

TRAIN natural_boosting(distribution => 'negative_binomial', categorical_features => ['store']) INTO demand
TARGET sales EXCLUDE (week) FROM sales WHERE week < 40;

CREATE VIEW ranges AS FROM PREDICT(demand, sales, quantiles => [0.05, 0.95]) WHERE week >= 40;

SELECT week, sales, quantile_0_05, quantile_0_95 FROM ranges WHERE store = 0 ORDER BY week;
.plot line week sales quantile_0_05 quantile_0_95

SELECT avg((sales BETWEEN quantile_0_05 AND quantile_0_95)::INT) AS covered FROM ranges;
