-- Makes features of raw events by a join, a window and a GROUP BY, then trains and scores. On a GPU the rows never leave it.
-- From the repository's root: warpframe -f examples/features.sql

CACHE TABLE features AS
WITH purchases AS (
  SELECT shopper_id, amount, department,
         date_part('epoch', bought) - date_part('epoch', lag(bought) OVER (PARTITION BY shopper_id ORDER BY bought)) AS gap
  FROM 'examples/data/events.parquet' JOIN 'examples/data/products.parquet' USING (product_id)
), habits AS (
  SELECT shopper_id, count(*) AS visits, avg(amount) AS usual_amount, stddev_pop(amount) AS spread,
         coalesce(max(gap), 0) AS longest_gap, count(*) FILTER (WHERE department = 'toys') AS toys
  FROM purchases GROUP BY shopper_id
)
SELECT * FROM habits JOIN 'examples/data/shoppers.parquet' USING (shopper_id);

TRAIN logistic_regression INTO leaving TARGET has_left FROM features WHERE shopper_id % 5 > 0 |> CALL standardize();

CREATE OR REPLACE TABLE scores AS
SELECT has_left, probability FROM PREDICT(leaving, (FROM features WHERE shopper_id % 5 = 0));

SELECT * FROM EVALUATE(leaving, (FROM features WHERE shopper_id % 5 = 0));
