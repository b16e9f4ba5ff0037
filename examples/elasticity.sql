-- Learns each store's demand curve, which says what a price that was never tried would sell.
-- From the repository's root: warpframe -f examples/elasticity.sql

CREATE VIEW sales AS FROM 'examples/data/sales.parquet';

TRAIN formula_boosting(formula => 'a * power(price, b)', init => {a: 100, b: -1}, links => {a: 'log'},
                       categorical_features => ['store']) INTO curves
TARGET sales EXCLUDE (week) FROM sales WHERE price < 5;

SELECT price, prediction, store FROM PREDICT(curves, sales) WHERE store < 4 AND NOT promo;
.plot scatter price prediction by store

FROM EVALUATE(curves, (FROM sales WHERE price >= 5));
