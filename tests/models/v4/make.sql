-- How these files were made, from the repository's root. They must never be made again.
CREATE VIEW rows AS FROM 'tests/models/rows.parquet';

TRAIN natural_boosting(distribution => 'tweedie', power => 1.3, n_estimators => 3, gamma => 0) INTO amounts TARGET grade
FEATURES (a, b, colour) FROM rows;
TRAIN weibull_boosting(event => 'seen', n_estimators => 3, gamma => 0) INTO times TARGET days FEATURES (a, colour)
FROM rows |> EXTEND price::DOUBLE + 1 AS days, grade > 1 AS seen;
TRAIN formula_boosting(formula => 'p * sigmoid(q * grade)', init => {p: 1, q: 0.5}, links => {p: 'log', q: 'logit'},
                       n_estimators => 3) INTO formula TARGET price FEATURES (a, colour) FROM rows;

EXPORT MODEL amounts TO 'tests/models/v4/amounts.wfm';
EXPORT MODEL times TO 'tests/models/v4/times.wfm';
EXPORT MODEL formula TO 'tests/models/v4/formula.wfm';
COPY (SELECT prediction, parameter_dispersion FROM PREDICT(amounts, rows) LIMIT 12) TO 'tests/models/v4/amounts.csv';
COPY (SELECT prediction, parameter_shape FROM PREDICT(times, rows) LIMIT 12) TO 'tests/models/v4/times.csv';
COPY (SELECT prediction, parameter_p, parameter_q FROM PREDICT(formula, rows) LIMIT 12) TO 'tests/models/v4/formula.csv';
