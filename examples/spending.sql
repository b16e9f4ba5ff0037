-- A regression on a table with a key, a string column and missing values.
-- From the repository's root: warpframe -f examples/spending.sql

CACHE TABLE customers AS FROM 'examples/data/customers.csv';

TRAIN linear_regression INTO spending TARGET spend FROM customers WHERE customer_id <= 500;

SELECT parameter, feature, round(value, 4) AS value FROM MODEL_PARAMETERS(spending);

SELECT * FROM EVALUATE(spending, (FROM customers WHERE customer_id > 500));
