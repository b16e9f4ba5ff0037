-- Classifies a CSV file as a spreadsheet saved it, and cross-validates the whole pipeline.
-- From the repository's root: warpframe -f examples/messy.sql

TRAIN logistic_regression(class_weight => 'balanced') INTO defaults TARGET Defaulted
VALIDATE (cv => 5, scoring => 'roc_auc')
FROM 'examples/data/loans.csv'
|> CALL simple_imputer(strategy => 'median', add_indicator => true)
|> CALL power_transformer();

SELECT * FROM PERMUTATION_IMPORTANCE(defaults, 'examples/data/loans.csv', scoring => 'roc_auc') ORDER BY importance DESC;

SELECT score, score_std FROM MODEL_TRIALS(defaults);
