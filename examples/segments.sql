-- Clusters points and customers.
-- From the repository's root: warpframe -f examples/segments.sql

TRAIN kmeans FROM 'examples/data/points.parquet';
SELECT * FROM EVALUATE(kmeans, 'examples/data/points.parquet');

CREATE VIEW customers AS FROM 'examples/data/customers.csv';

-- The model remembers the standardization, so PREDICT takes ages and incomes as they are.
TRAIN kmeans(n_clusters => 5) INTO segments
  FROM STANDARDIZE((SELECT age, income FROM customers));

SELECT prediction AS segment, count(*) AS customers, round(avg(age)) AS age, round(avg(income)) AS income
FROM PREDICT(segments, customers)
GROUP BY segment
ORDER BY age;
