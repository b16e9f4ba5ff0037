//! The model file: every version that was ever written, and files that are damaged or hostile.

use std::fs;
use std::path::{Path, PathBuf};

use rand::Rng;
use warpframe_models::Model;

use crate::support::{Db, assert_close, floats, mutated, on_both_devices, random, texts};

const ROWS: &str = "'tests/models/rows.parquet'";

fn fixtures() -> Vec<PathBuf> {
    let versions = fs::read_dir("tests/models").unwrap().flatten().filter_map(|entry| fs::read_dir(entry.path()).ok());
    let mut files: Vec<PathBuf> = versions.flatten().flatten().map(|entry| entry.path()).collect();
    files.retain(|path| path.extension().is_some_and(|extension| extension == "wfm"));
    files.sort();
    assert!(files.len() >= 22);
    files
}

fn application(fixture: &Path) -> String {
    let function = match fixture.file_stem().and_then(|name| name.to_str()) {
        Some("transformer") => "TRANSFORM",
        Some("search") => "NEIGHBORS",
        _ => "PREDICT",
    };
    format!("FROM {function}(m, {ROWS})")
}

fn every_format_version_opens_and_predicts_as_it_did(db: &Db) {
    for fixture in fixtures() {
        db.run(&format!("IMPORT MODEL m FROM '{}'", fixture.display()));
        let expected = db.run(&format!("FROM '{}'", fixture.with_extension("csv").display()));
        let found = db.run(&format!("{} LIMIT {} /* cpu */", application(&fixture), expected.num_rows()));
        for (position, field) in expected.schema().fields().iter().enumerate() {
            let found = found.project(&[found.schema().index_of(field.name()).unwrap()]).unwrap();
            match field.data_type().is_numeric() {
                true => assert_close(&floats(found.column(0)), &floats(expected.column(position)), 1e-6, field.name()),
                false => assert_eq!(texts(&found), texts(&expected.project(&[position]).unwrap())),
            }
        }
        assert!(db.texts("DESCRIBE MODEL m").iter().any(|fact| fact.starts_with("TRAIN ")));
        assert!(db.run("FROM MODEL_PARAMETERS(m)").num_rows() > 0);
    }
}

/// The file with its last section changed, under a checksum that matches.
fn resealed(file: &[u8], change: impl FnOnce(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let start = 12 + 40 + u64::from_le_bytes(file[12..20].try_into().unwrap()) as usize;
    let content = change(&file[start + 40..]);
    [&file[..start], &(content.len() as u64).to_le_bytes(), blake3::hash(&content).as_bytes(), &content].concat()
}

fn a_malformed_file_with_a_right_checksum_does_no_harm(db: &Db) {
    let (folder, random) = (tempfile::tempdir().unwrap(), &mut random(0));
    let (path, mut refused, mut applied) = (folder.path().join("m.wfm"), 0, 0);
    for fixture in fixtures() {
        let whole = fs::read(&fixture).unwrap();
        for round in 0..1500 {
            let file = resealed(&whole, |content| {
                // Small numbers are node numbers, positions and counts.
                let small: Vec<usize> = (0..content.len()).filter(|&at| (1..24).contains(&content[at])).collect();
                let mut changed = content.to_vec();
                changed[small[random.random_range(0..small.len())]] = random.random_range(0..24);
                if round % 2 == 0 { changed } else { mutated(content, random) }
            });
            if Model::from_file(&file).is_err() {
                refused += 1;
            } else if round % if db.is_gpu() { 100 } else { 10 } == 0 {
                fs::write(&path, file).unwrap();
                db.run(&format!("IMPORT MODEL m FROM '{}'; DESCRIBE MODEL m", path.display()));
                match db.try_run(&format!("{} /* cpu */", application(&fixture))) {
                    Ok(_) => applied += 1,
                    Err(error) => assert!(!error.to_string().contains("panic"), "{error}"),
                }
            }
        }
    }
    assert!(refused > 1000 && applied > 10, "{refused} were refused and {applied} applied");
}

on_both_devices!(
    every_format_version_opens_and_predicts_as_it_did,
    a_malformed_file_with_a_right_checksum_does_no_harm
);

#[test]
fn every_change_and_every_cut_is_noticed() {
    let whole = fs::read("tests/models/v1/clusterer.wfm").unwrap();
    Model::from_file(&whole).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 0x10;
        let error = Model::from_file(&changed).unwrap_err().to_string();
        assert!(error.contains(if (8..12).contains(&at) { "is newer than" } else { "damaged" }), "{at}: {error}");
        assert_eq!(Model::from_file(&whole[..at]).unwrap_err().to_string(), "it is damaged: it ends too soon");
    }
    assert!(Model::from_file(&[&whole[..], &[0]].concat()).is_err());
}
