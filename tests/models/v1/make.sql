-- How these files were made, from the repository's root. They must never be made again.
CREATE VIEW rows AS
SELECT value AS id, (value * 37 % 101)::FLOAT / 7 AS a, nullif(value * 53 % 17, 3) AS b,
       ['red', 'green', 'blü'][value % 3 + 1] AS colour, value % 4 * 0.5 AS grade,
       DATE '2024-01-01' + (value * 7 % 90)::INT AS day, (value * 11 % 40)::DECIMAL(9, 2) AS price,
       [sin(value), cos(value)] AS embedding, CASE WHEN value * 37 % 101 + value % 30 > 70 THEN 'yes' ELSE 'no' END AS label
FROM range(200);
COPY rows TO 'tests/models/rows.parquet';

TRAIN logistic_regression(categorical_features => ['grade']) INTO classifier TARGET label
FROM 'tests/models/rows.parquet'
|> EXTEND CASE WHEN NOT (b IS NULL OR a > 9 AND b <> 5) THEN -b % 3 ELSE length(colour) END AS mixed
|> CALL standardize(exclude => ['grade'])
|> EXTEND ln(1 + abs(a)) AS l, TRY_CAST(a * 100 AS TINYINT) AS small;
TRAIN linear_regression INTO regressor TARGET price FROM 'tests/models/rows.parquet' |> CALL kmeans(n_clusters => 2, columns => ['a']);
TRAIN kmeans(n_clusters => 3) INTO clusterer FEATURES (a, b) FROM 'tests/models/rows.parquet';
TRAIN pca(n_components => 2, columns => ['a', 'b', 'price']) INTO transformer FROM 'tests/models/rows.parquet' |> CALL standardize();

EXPORT MODEL classifier TO 'tests/models/v1/classifier.wfm';
EXPORT MODEL regressor TO 'tests/models/v1/regressor.wfm';
EXPORT MODEL clusterer TO 'tests/models/v1/clusterer.wfm';
EXPORT MODEL transformer TO 'tests/models/v1/transformer.wfm';
COPY (SELECT prediction, probability FROM PREDICT(classifier, 'tests/models/rows.parquet') LIMIT 12) TO 'tests/models/v1/classifier.csv';
COPY (SELECT prediction FROM PREDICT(regressor, 'tests/models/rows.parquet') LIMIT 12) TO 'tests/models/v1/regressor.csv';
COPY (SELECT prediction, distance FROM PREDICT(clusterer, 'tests/models/rows.parquet') LIMIT 12) TO 'tests/models/v1/clusterer.csv';
COPY (SELECT pc1, pc2 FROM TRANSFORM(transformer, 'tests/models/rows.parquet') LIMIT 12) TO 'tests/models/v1/transformer.csv';
