//! Other libraries' tree models: reading XGBoost's, LightGBM's and Treelite's, and writing XGBoost's.

mod foreign;
mod json;
mod lightgbm;
mod treelite;
mod xgboost;
mod xgboost_export;

pub use foreign::ImportedColumns;

use crate::file::is_model_file;
use crate::{Error, Model, Result, refuse};

/// What is wrong with a file, to follow "cannot import it: ".
type Parsed<T> = std::result::Result<T, String>;

fn unsupported<T>(what: impl std::fmt::Display) -> Parsed<T> {
    Err(format!("{what} is not supported"))
}

impl Model {
    /// Reads a file of any format that is known, by its content. `statement` is what a foreign model
    /// will say that it came from.
    pub fn import(bytes: &[u8], columns: &ImportedColumns, statement: &str) -> Result<Model> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_start();
        let foreign = match text {
            _ if is_model_file(bytes) && *columns != ImportedColumns::default() => {
                refuse!("a Warpframe model has its own FEATURES and TARGET")
            }
            _ if is_model_file(bytes) => return Model::from_file(bytes),
            [b'{', ..] => json::parse(text).and_then(xgboost::read),
            [b't', b'r', b'e', b'e', b'\n' | b'\r', ..] => lightgbm::read(text),
            [1..=9, 0, 0, 0, ..] => treelite::read(bytes),
            [0x80, 2..=5, ..] => unsupported("a pickle, which runs code when it is opened,"),
            [b'b', b'i', b'n', b'f', ..] => {
                Err("XGBoost's old binary format is not supported; save the model as .json or .ubj".into())
            }
            _ => Err("it is no model of Warpframe, XGBoost (JSON or UBJSON), LightGBM (text) or Treelite".into()),
        };
        foreign.and_then(|foreign| foreign.into_model(columns, statement)).map_err(Error::Invalid)
    }
}
