-- Classifies text, with a search over the vectorizer's options and the classifier's.
-- From the repository's root: warpframe -f examples/reviews.sql

CREATE VIEW reviews AS FROM SPLIT('examples/data/reviews.parquet', test_size => 0.2, key => 'review_id');

TRAIN linear_svc(c => loguniform(0.01, 10)) INTO sentiment TARGET liked
VALIDATE (cv => 3, n_iter => 8)
FROM reviews WHERE split = 'train'
|> CALL tfidf_vectorizer(ngram_range => grid([1, 1], [1, 2]), min_df => 2);

SELECT rank, score, tfidf_vectorizer_ngram_range AS words, c FROM MODEL_TRIALS(sentiment) ORDER BY rank;

SELECT feature, value FROM MODEL_PARAMETERS(sentiment) WHERE parameter = 'coef' ORDER BY value DESC LIMIT 5;

SELECT accuracy, f1, roc_auc FROM EVALUATE(sentiment, (FROM reviews WHERE split = 'test'));
