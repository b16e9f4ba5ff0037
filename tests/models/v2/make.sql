-- How these files were made, from the repository's root. They must never be made again.
CREATE VIEW rows AS FROM 'tests/models/rows.parquet';

TRAIN gradient_boosting_classifier(n_estimators => 2, max_depth => 2) INTO boosted TARGET label FEATURES (a, b, colour, day) FROM rows;
TRAIN random_forest_classifier(n_estimators => 2, max_depth => 3) INTO forest TARGET colour FEATURES (a, b, label) FROM rows;
TRAIN decision_tree_regressor(max_depth => 3) INTO tree TARGET grade FEATURES (price, colour) FROM rows;
TRAIN isolation_forest(n_estimators => 2, max_samples => 8) INTO detector FEATURES (a, colour) FROM rows;

EXPORT MODEL boosted TO 'tests/models/v2/boosted.wfm';
EXPORT MODEL forest TO 'tests/models/v2/forest.wfm';
EXPORT MODEL tree TO 'tests/models/v2/tree.wfm';
EXPORT MODEL detector TO 'tests/models/v2/detector.wfm';
COPY (SELECT prediction, probability FROM PREDICT(boosted, rows) LIMIT 12) TO 'tests/models/v2/boosted.csv';
COPY (SELECT prediction, probability_red FROM PREDICT(forest, rows) LIMIT 12) TO 'tests/models/v2/forest.csv';
COPY (SELECT prediction FROM PREDICT(tree, rows) LIMIT 12) TO 'tests/models/v2/tree.csv';
COPY (SELECT prediction, score FROM PREDICT(detector, rows) LIMIT 12) TO 'tests/models/v2/detector.csv';
