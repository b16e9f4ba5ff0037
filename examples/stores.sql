-- Fits a model for each store, and scores later weeks with each store's own.
-- From the repository's root: warpframe -f examples/stores.sql

CREATE TABLE models AS
SELECT store, fit_ridge(sales, price, promo, alpha => 0.5) AS model
FROM 'examples/data/sales.parquet' WHERE week < 44 GROUP BY store;

CREATE VIEW forecasts AS
SELECT later.*, predict(model, price, promo) AS expected
FROM 'examples/data/sales.parquet' AS later LEFT JOIN models USING (store) WHERE week >= 44;

SELECT store, mean_absolute_error(sales, expected) AS error FROM forecasts GROUP BY store ORDER BY error DESC LIMIT 3;

SELECT r2_score(sales, expected) AS r2 FROM forecasts;
