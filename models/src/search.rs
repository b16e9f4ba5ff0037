//! NEIGHBORS and PAIRWISE_DISTANCES: each pairs a relation's rows with those that a model holds.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use warpframe_kernels::column::Batch;
use warpframe_kernels::neighbours::{Directory, Matching, Place};
use warpframe_kernels::program::{Program, Runtime};
use warpframe_kernels::watch::Watch;

use crate::apply::{Binding, OUTPUT};
use crate::model::{Head, Model};
use crate::options::{Kind, OptionSpec, Options};
use crate::{Result, refuse};

const N_NEIGHBORS: OptionSpec = OptionSpec::new(
    &["n_neighbors"],
    Kind::Count { least: 1, default: None },
    "How many for each row, or all that there are. By default as many as the model was trained for.",
);
const PREFIX: OptionSpec = OptionSpec { about: "A prefix for the names of the new columns.", ..OUTPUT };
pub const NEIGHBORS_OPTIONS: &[OptionSpec] = &[N_NEIGHBORS, PREFIX];
pub const PAIRWISE_OPTIONS: &[OptionSpec] = &[PREFIX];

/// A model, bound to a relation's columns.
#[derive(Debug)]
pub struct Pairing {
    directory: Arc<Directory>,
    matching: Matching,
    /// Gives the features.
    pub program: Program,
    /// What comes after the relation's columns.
    pub added: Vec<FieldRef>,
    /// How many columns it gives in all.
    pub width: usize,
}

impl Pairing {
    /// `takes_all` is for PAIRWISE_DISTANCES.
    pub fn new(model: &Model, takes_all: bool, options: &Options, fields: &Fields) -> Result<Pairing> {
        let Head::Search { directory, neighbours } = &model.head else {
            refuse!("the model is of {}; TRAIN nearest_neighbors to search its rows", model.algorithm)
        };
        let matching = if takes_all {
            Matching::All
        } else {
            Matching::Nearest(options.count(&N_NEIGHBORS).unwrap_or(*neighbours))
        };
        let own = [("rank".to_owned(), DataType::Int64), ("distance".to_owned(), DataType::Float64)];
        let stored =
            directory.columns.iter().map(|(name, values)| (format!("neighbor_{name}"), values.0.data_type().clone()));
        let prefix = options.text(&PREFIX).map_or(String::new(), |prefix| prefix + "_");
        let field = |(name, data_type)| Arc::new(Field::new(format!("{prefix}{name}"), data_type, true));
        let added = Vec::from_iter(own.into_iter().skip(takes_all.into()).chain(stored).map(field));
        if let Some(clash) = added.iter().find(|new| fields.find(new.name()).is_some()) {
            refuse!(
                "the relation already has a column \"{}\"; give the new ones a prefix with output => '...'",
                clash.name()
            );
        }
        let mut binding = Binding::new(model, fields);
        let features = binding.bind(&model.program.outputs)?;
        Ok(Pairing {
            directory: directory.clone(),
            matching,
            program: binding.graph.program(&features),
            width: fields.len() + added.len(),
            added,
        })
    }

    /// How many rows it gives for each.
    pub fn each(&self) -> usize {
        self.directory.each(self.matching)
    }

    /// How many plain passes over the features it takes as long as.
    pub fn effort(&self) -> f64 {
        self.directory.nanoseconds() as f64 / self.program.outputs.len() as f64
    }

    /// For a batch that has rows: its columns, and the added ones.
    pub fn run(&self, runtime: &Runtime, watch: &Watch, batch: &Batch) -> warpframe_kernels::Result<Batch> {
        let place = Place { device: runtime.device.clone(), watch: watch.clone() };
        self.directory.matches(&place, self.matching, &self.program.run(runtime, batch)?, batch)
    }
}
