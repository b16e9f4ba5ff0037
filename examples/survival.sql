-- Learns how long machines last, although many of them are still running.
-- From the repository's root: warpframe -f examples/survival.sql

CREATE VIEW machines AS FROM SPLIT('examples/data/machines.parquet');

TRAIN weibull_boosting(event => 'failed') INTO lifetime TARGET days FROM machines WHERE split = 'train';

SELECT heat, survival_365, maker FROM PREDICT(lifetime, machines, times => [365]) WHERE split = 'test';
.plot scatter heat survival_365 by maker

FROM EVALUATE(lifetime, (FROM machines WHERE split = 'test'));
