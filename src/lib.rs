//! Warpframe: SQL and machine learning on the GPU, from Parquet to predictions. Without a GPU it
//! runs on the CPU.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), warpframe::Error> {
//! let engine = warpframe::Engine::new()?;
//! let script = "
//!     TRAIN linear_regression INTO line TARGET y FROM (VALUES (1, 3), (2, 5), (3, 7)) AS t(x, y);
//!     SELECT prediction FROM PREDICT(line, (SELECT 10 AS x))";
//! let batches = engine.sql(script).await?.batches().await?;
//! assert_eq!(batches[0].num_rows(), 1);
//! # Ok(())
//! # }
//! ```

#[cfg(feature = "cluster")]
pub mod cluster;
mod engine;
mod prepared;
mod results;
#[cfg(feature = "server")]
pub mod server;

pub use datafusion;
pub use datafusion::arrow;
/// One value of any of Arrow's types. `Value::from` takes Rust's numbers and strings, and options of them.
pub use datafusion::scalar::ScalarValue as Value;
pub use engine::{Engine, EngineBuilder};
pub use prepared::Prepared;
pub use results::Results;
pub use warpframe_sql::{
    Activity, Description, DeviceChoice, Error, ErrorKind, Iteration, Names, Place, Prediction, Predictor, Progress,
    Statement,
};

pub type Result<T, E = Error> = std::result::Result<T, E>;
