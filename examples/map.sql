-- Finds segments of customers without being told how many there are, and draws them on a map.
-- From the repository's root: warpframe -f examples/map.sql

CREATE VIEW customers AS SELECT customer_id, age, income FROM 'examples/data/customers.csv';

TRAIN hdbscan(min_cluster_size => 30, min_samples => 5) INTO segments FROM STANDARDIZE(customers);
TRAIN umap(n_epochs => 200, min_dist => 0.5) INTO map FROM STANDARDIZE(customers);

-- Both models place new customers too. Segment -1 is those who fit none.
CREATE TABLE placed AS FROM TRANSFORM(map, PREDICT(segments, customers, output => 'segment'));

SELECT umap1, umap2, segment FROM placed;
.plot scatter umap1 umap2 by segment

-- How well the segments stand apart on the map, from -1 to 1.
FROM SILHOUETTE_SCORE((FROM placed WHERE segment >= 0), labels => 'segment', columns => ['umap1', 'umap2']);
