//! Products of the features.

use std::collections::HashMap;

use warpframe_kernels::program::{Arithmetic, NodeId};

use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Options};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::statistics::moments;
use crate::{Result, refuse};

const MOST_TERMS: usize = 20_000;

const DEGREE: OptionSpec = OptionSpec::new(
    &["degree"],
    Kind::Between { least: 1, most: 64, default: Some(2) },
    "The most factors of a product.",
);
const INTERACTION_ONLY: OptionSpec = OptionSpec::new(&["interaction_only"], Kind::Flag(false), "Use no factor twice.");
const INCLUDE_BIAS: OptionSpec = OptionSpec::new(&["include_bias"], Kind::Flag(true), "Add the column `1`, of ones.");

pub(crate) const POLYNOMIAL_FEATURES: Algorithm = Algorithm {
    names: &["polynomial_features"],
    about: "Replaces `a` and `b` by `1`, `a`, `b`, `a^2`, `a b` and `b^2`, which SQL names in double quotes. A product with \
            NULL is NULL. It gives at most 20,000 columns.",
    task: Task::Projection(names),
    options: &[DEGREE, INTERACTION_ONLY, INCLUDE_BIAS, COLUMNS, EXCLUDE],
    inputs: Inputs::Dense,
    effort: 1.0,
    fit,
};

/// Each product's factors, in ascending order.
fn terms(options: &Options, width: usize) -> Result<Vec<Vec<usize>>> {
    let (mut terms, mut shorter, gap) = (vec![Vec::new()], 0..1, usize::from(options.flag(&INTERACTION_ONLY)));
    for _ in 0..options.count(&DEGREE).unwrap_or_default() {
        for base in shorter.clone() {
            for factor in terms[base].last().map_or(0, |last| last + gap)..width {
                terms.push([&terms[base][..], &[factor]].concat());
            }
            if terms.len() > MOST_TERMS {
                refuse!(
                    "polynomial_features would give over {MOST_TERMS} columns; lower degree, or choose with columns => [...]"
                );
            }
        }
        shorter = shorter.end..terms.len();
    }
    Ok(terms.split_off(usize::from(!options.flag(&INCLUDE_BIAS))))
}

fn names(options: &Options, features: Option<&[String]>) -> Result<Vec<String>> {
    let Some(features) = features else {
        refuse!("polynomial_features cannot take a list whose length is not known in advance");
    };
    let power = |run: &[usize]| {
        if let [only] = run { features[*only].clone() } else { format!("{}^{}", features[run[0]], run.len()) }
    };
    let name = |term: Vec<usize>| {
        if term.is_empty() { "1".into() } else { Vec::from_iter(term.chunk_by(|a, b| a == b).map(power)).join(" ") }
    };
    Ok(crate::names::numbered(terms(options, features.len())?.into_iter().map(name)))
}

fn fit(training: &mut Training) -> Result<Fitted> {
    moments(training.dataset, training.features, None)?;
    let (graph, terms) = (&mut training.dataset.graph, terms(training.options, training.features.len())?);
    let mut known = HashMap::<&[usize], NodeId>::new();
    let product = |at: usize| {
        let term = &terms[at][..];
        let node = match term {
            &[] => graph.number(1.0, &graph.data_type(training.features[0].node).clone()),
            &[only] => training.features[only].checked(graph),
            [earlier @ .., last] => {
                graph.compute(known[earlier], Arithmetic::Multiply, known[std::slice::from_ref(last)])
            }
        };
        *known.entry(term).or_insert(node)
    };
    Ok(Fitted::new((0..terms.len()).map(product).collect(), Vec::new()))
}
