-- How these files were made, from the repository's root. They must never be made again.
CREATE VIEW rows AS FROM 'tests/models/rows.parquet';
CREATE VIEW later AS FROM rows OFFSET 6 LIMIT 40;

TRAIN nearest_neighbors(n_neighbors => 2, algorithm => 'ivf', n_probes => 3) INTO search FEATURES (a, b)
FROM (SELECT a, b, colour, grade FROM later);
TRAIN k_neighbors_classifier(weights => 'distance', metric => 'cosine') INTO votes TARGET colour FEATURES (a, b) FROM later;
TRAIN k_neighbors_regressor(metric => 'manhattan') INTO mean TARGET grade FEATURES (a, colour) FROM later;
TRAIN kernel_density INTO density FEATURES (a, b) FROM later;
TRAIN hdbscan(min_cluster_size => 3) INTO members FEATURES (a, b) FROM later;
TRAIN umap(n_epochs => 30) INTO transformer FEATURES (a, b) FROM later;

EXPORT MODEL search TO 'tests/models/v5/search.wfm';
EXPORT MODEL votes TO 'tests/models/v5/votes.wfm';
EXPORT MODEL mean TO 'tests/models/v5/mean.wfm';
EXPORT MODEL density TO 'tests/models/v5/density.wfm';
EXPORT MODEL members TO 'tests/models/v5/members.wfm';
EXPORT MODEL transformer TO 'tests/models/v5/transformer.wfm';
COPY (SELECT rank, distance, neighbor_colour FROM NEIGHBORS(search, rows) LIMIT 12) TO 'tests/models/v5/search.csv';
COPY (SELECT prediction, probability_red FROM PREDICT(votes, rows) LIMIT 12) TO 'tests/models/v5/votes.csv';
COPY (SELECT prediction FROM PREDICT(mean, rows) LIMIT 12) TO 'tests/models/v5/mean.csv';
COPY (SELECT prediction FROM PREDICT(density, rows) LIMIT 12) TO 'tests/models/v5/density.csv';
COPY (SELECT prediction, probability FROM PREDICT(members, rows) LIMIT 12) TO 'tests/models/v5/members.csv';
COPY (SELECT umap1, umap2 FROM TRANSFORM(transformer, rows) LIMIT 12) TO 'tests/models/v5/transformer.csv';
