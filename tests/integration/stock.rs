//! Compares our answers with those of DataFusion as it comes.

use datafusion::prelude::{SessionConfig, SessionContext};
use warpframe::arrow::array::RecordBatch;
use warpframe::arrow::compute::concat_batches;

use crate::support::{Db, floats, texts};

pub struct Stock(pub SessionContext);

/// Each row's other values as text, and then its floats.
type Row = (Vec<String>, Vec<f64>);

fn rows(batch: &RecordBatch, is_ordered: bool) -> Vec<Row> {
    let (of_floats, others): (Vec<usize>, _) =
        (0..batch.num_columns()).partition(|&at| batch.column(at).data_type().is_floating());
    let numbers: Vec<Vec<f64>> = of_floats.iter().map(|&at| floats(batch.column(at))).collect();
    let row = |(row, mut texts): (usize, Vec<String>)| {
        texts.extend(of_floats.iter().map(|&at| batch.column(at).is_null(row).to_string()));
        (texts, numbers.iter().map(|column| if column[row].is_nan() { f64::NAN } else { column[row] + 0.0 }).collect())
    };
    let mut rows: Vec<Row> = texts(&batch.project(&others).unwrap()).into_iter().enumerate().map(row).collect();
    if !is_ordered {
        let by_floats = |a: &Row, b: &Row| {
            a.1.iter().zip(&b.1).map(|(a, b)| (*a as f32).total_cmp(&(*b as f32))).find(|order| order.is_ne())
        };
        rows.sort_by(|a, b| a.0.cmp(&b.0).then_with(|| by_floats(a, b).unwrap_or(std::cmp::Ordering::Equal)));
    }
    rows
}

impl Stock {
    pub fn new() -> Stock {
        Stock(SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1)))
    }

    /// Returns the number of rows, or `None` if both fail. Rows are compared in order if the query's last line has ORDER BY.
    pub fn check(&self, db: &Db, query: &str) -> Result<Option<usize>, String> {
        let expected = db.runtime.block_on(async {
            let frame = self.0.sql(query).await?;
            let schema = frame.schema().inner().clone();
            let batches = frame.collect().await?;
            Ok::<_, datafusion::error::DataFusionError>(concat_batches(
                &batches.first().map_or(schema, RecordBatch::schema),
                &batches,
            )?)
        });
        let (found, expected) = match (db.try_run(query), expected) {
            (Ok((found, _)), Ok(expected)) => (found, expected),
            (Err(ours), Err(_)) if !ours.to_string().contains("GPU") && !ours.to_string().contains("kernel") => {
                return Ok(None);
            }
            (found, expected) => {
                return Err(format!(
                    "{query}\nwe give {:?}, and DataFusion {:?}",
                    found.err().map(|error| error.to_string()),
                    expected.err()
                ));
            }
        };
        let is_ordered = query.rsplit(')').next().is_some_and(|end| end.to_lowercase().contains("order by"));
        let (found, expected) = (rows(&found, is_ordered), rows(&expected, is_ordered));
        let is_close = |(a, b): (&f64, &f64)| {
            a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-9 * b.abs().clamp(1.0, f64::MAX)
        };
        match found.iter().zip(&expected).find(|(a, b)| a.0 != b.0 || !a.1.iter().zip(&b.1).all(is_close)) {
            _ if found.len() != expected.len() => {
                Err(format!("{query}\ngives {} rows, not {}", found.len(), expected.len()))
            }
            Some((found, expected)) => Err(format!("{query}\ngives {found:?}\n  not {expected:?}")),
            None => Ok(Some(found.len())),
        }
    }
}
