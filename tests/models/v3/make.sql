-- How these files were made, from the repository's root. They must never be made again.
CREATE VIEW rows AS FROM 'tests/models/rows.parquet';

TRAIN linear_svc(c => grid(0.1, 1)) INTO margins TARGET label FEATURES (a, words, hashed) VALIDATE (cv => 2)
FROM rows |> EXTEND colour || ' and ' || b AS words, colour AS hashed
|> CALL tfidf_vectorizer(columns => ['words'], ngram_range => [1, 2], stop_words => ['and'], sublinear_tf => true)
|> CALL hashing_vectorizer(columns => ['hashed'], n_features => 8);
TRAIN gaussian_mixture(n_components => 2) INTO mixture FEATURES (a, b)
FROM rows |> CALL power_transformer(columns => ['a']) |> CALL quantile_transformer(columns => ['b'], output_distribution => 'normal');
TRAIN poisson_regressor INTO amounts TARGET grade FEATURES (a, price, colour)
FROM rows |> SET price = price::DOUBLE + 1 |> CALL power_transformer(columns => ['price'], method => 'box-cox')
|> CALL k_bins_discretizer(columns => ['a'], n_bins => 3) |> CALL target_encoder(columns => ['colour']);
TRAIN kmeans(n_clusters => 2) INTO sparse FEATURES (b, colour) FROM rows |> CALL count_vectorizer(columns => ['colour']);
TRAIN normalizer(columns => ['a', 'b']) INTO transformer FROM rows |> CALL simple_imputer(columns => ['a', 'b']);

EXPORT MODEL margins TO 'tests/models/v3/margins.wfm';
EXPORT MODEL mixture TO 'tests/models/v3/mixture.wfm';
EXPORT MODEL amounts TO 'tests/models/v3/amounts.wfm';
EXPORT MODEL sparse TO 'tests/models/v3/sparse.wfm';
EXPORT MODEL transformer TO 'tests/models/v3/transformer.wfm';
COPY (SELECT prediction, score FROM PREDICT(margins, rows) LIMIT 12) TO 'tests/models/v3/margins.csv';
COPY (SELECT prediction, probability_0, score FROM PREDICT(mixture, rows) LIMIT 12) TO 'tests/models/v3/mixture.csv';
COPY (SELECT prediction FROM PREDICT(amounts, rows) LIMIT 12) TO 'tests/models/v3/amounts.csv';
COPY (SELECT prediction, distance FROM PREDICT(sparse, rows) LIMIT 12) TO 'tests/models/v3/sparse.csv';
COPY (SELECT a FROM TRANSFORM(transformer, rows) LIMIT 12) TO 'tests/models/v3/transformer.csv';
