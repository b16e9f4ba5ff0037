-- Boosted trees on a table with a string and missing values, and why they predict what they do.
-- From the repository's root: warpframe -f examples/explain.sql

CACHE TABLE customers AS FROM 'examples/data/customers.csv';

TRAIN gradient_boosting_regressor(max_depth => 3, learning_rate => 0.3, early_stopping_rounds => 3)
INTO spending TARGET spend FROM customers WHERE customer_id <= 500;

SELECT customer_id, prediction, shap_base, shap_age, shap_income, shap_plan
FROM PREDICT(spending, customers, shap => true) WHERE customer_id > 595;

SELECT * FROM EVALUATE(spending, (FROM customers WHERE customer_id > 500));
