//! Runs the `.slt` files in tests/sql. Floats are shown to three decimals.

use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use crate::support::{Db, floats, on_both_devices, texts};

struct Connection(Db);

impl DB for Connection {
    type Error = warpframe::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, warpframe::Error> {
        let (batch, _) = self.0.try_run(sql)?;
        let mut rows = texts(&batch);
        for (column, array) in batch.columns().iter().enumerate().filter(|(_, array)| array.data_type().is_floating()) {
            for (row, value) in rows.iter_mut().zip(floats(array)).filter(|(_, value)| value.is_finite()) {
                row[column] = ((value * 1e3).round() / 1e3 + 0.0).to_string();
            }
        }
        // TRAIN's device and time differ from run to run.
        if let (Ok(device), Ok(seconds)) = (batch.schema().index_of("device"), batch.schema().index_of("seconds")) {
            assert!(rows[0][device] == self.0.device.to_string() || sql.contains("/* cpu */"), "{sql}");
            rows[0].drain(device..=seconds);
        }
        Ok(DBOutput::Rows { types: vec![DefaultColumnType::Any; rows.first().map_or(0, Vec::len)], rows })
    }
}

fn run(db: &Db, file: &str) {
    let mut runner = Runner::new(|| async { Ok(Connection(Db::on(db.device))) });
    if let Err(failure) = runner.run_file(format!("tests/sql/{file}.slt")) {
        panic!("{}", failure.display(false));
    }
}

macro_rules! files {
    ($($file:ident),+) => {
        $(fn $file(db: &Db) {
            run(db, stringify!($file))
        })+
        on_both_devices!($($file),+);

        #[test]
        fn every_file_is_run() {
            assert_eq!(std::fs::read_dir("tests/sql").unwrap().count(), [$(stringify!($file)),+].len());
        }
    };
}

files!(
    cache,
    encoders,
    features,
    generators,
    groups,
    linear,
    metrics,
    text,
    validation,
    models,
    neighbours,
    ordinary_data,
    pipes,
    predict,
    preprocessing,
    train,
    transformers,
    trees
);
