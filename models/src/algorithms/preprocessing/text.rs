//! Turns strings into sparse columns of their terms.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::datatypes::DataType::Utf8View;
use rayon::prelude::*;
use warpframe_kernels::program::{NodeId, Op};
use warpframe_kernels::sparse::sparse_type;
use warpframe_kernels::text::{Coding, Frequency, MOST_TERM_WORDS, Norm, TermCount, Terms, Tokenizer, Vocabulary};

use super::stop_words::ENGLISH;
use crate::features::Source;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec, Options};
use crate::registry::{Algorithm, Columnwise, Fitted, Inputs, Takes, Task, Training};
use crate::{Result, refuse};

const LOWERCASE: OptionSpec = OptionSpec::new(&["lowercase"], Kind::Flag(true), "Make the words lower case.");
const NGRAM_RANGE: OptionSpec =
    OptionSpec::new(&["ngram_range"], Kind::Range([1.0, 1.0]), "The fewest and the most words of a term, up to 16.");
const STOP_WORDS: OptionSpec =
    OptionSpec::new(&["stop_words"], Kind::StopWords, "Words that are dropped before terms are made.");
const BINARY: OptionSpec = OptionSpec::new(&["binary"], Kind::Flag(false), "Count a term once in a row.");
const MIN_DF: OptionSpec =
    OptionSpec::new(&["min_df"], Kind::CountOrShare { count: Some(1), share: None }, "Drop the terms of fewer rows.");
const MAX_DF: OptionSpec =
    OptionSpec::new(&["max_df"], Kind::CountOrShare { count: None, share: Some(1.0) }, "Drop the terms of more rows.");
const MAX_FEATURES: OptionSpec = OptionSpec::new(
    &["max_features"],
    Kind::Count { least: 1, default: None },
    "Keep only so many of the commonest terms. A tie goes to the earlier.",
);
const NORM: OptionSpec =
    OptionSpec::new(&["norm"], Kind::Choice(&["l2", "l1", "none"]), "By which each row gets a size of 1.");
const USE_IDF: OptionSpec = OptionSpec::new(&["use_idf"], Kind::Flag(true), "Weigh each term by its rarity.");
const SMOOTH_IDF: OptionSpec = OptionSpec::new(&["smooth_idf"], Kind::Flag(true), "As if one more row had every term.");
const SUBLINEAR_TF: OptionSpec = OptionSpec::new(&["sublinear_tf"], Kind::Flag(false), "Use 1 + ln(count).");
const N_FEATURES: OptionSpec = OptionSpec::new(
    &["n_features"],
    Kind::Between { least: 1, most: 1 << 26, default: Some(1 << 20) },
    "How many indices there are.",
);
const ALTERNATE_SIGN: OptionSpec =
    OptionSpec::new(&["alternate_sign"], Kind::Flag(true), "Let half of the terms count down.");

pub(crate) const COUNT_VECTORIZER: Algorithm = Algorithm {
    names: &["count_vectorizer"],
    about: "Replaces each string column by a sparse one of its terms' counts, in the order of their UTF-8. A word is two or more \
            letters, digits or underscores. It takes no `WEIGHT`. Learns each term's index as `vocabulary`.",
    task: Task::Columnwise(Columnwise {
        takes: |_| Takes::Strings,
        gives: |_, _| Ok(sparse_type()),
        ..Columnwise::FLOATS
    }),
    options: &[LOWERCASE, NGRAM_RANGE, STOP_WORDS, BINARY, MIN_DF, MAX_DF, MAX_FEATURES, COLUMNS, EXCLUDE],
    inputs: Inputs::Raw,
    effort: 100.0,
    fit: with_vocabulary,
};

pub(crate) const TFIDF_VECTORIZER: Algorithm = Algorithm {
    names: &["tfidf_vectorizer"],
    about: "As `count_vectorizer`, with rare terms weighing more and rows of size 1. Learns `vocabulary` and `idf`.",
    options: &[
        LOWERCASE,
        NGRAM_RANGE,
        STOP_WORDS,
        BINARY,
        MIN_DF,
        MAX_DF,
        MAX_FEATURES,
        NORM,
        USE_IDF,
        SMOOTH_IDF,
        SUBLINEAR_TF,
        COLUMNS,
        EXCLUDE,
    ],
    ..COUNT_VECTORIZER
};

pub(crate) const HASHING_VECTORIZER: Algorithm = Algorithm {
    names: &["hashing_vectorizer"],
    about: "As `count_vectorizer`, but a term's index is its hash, the same as scikit-learn's. It learns nothing.",
    options: &[LOWERCASE, NGRAM_RANGE, STOP_WORDS, BINARY, N_FEATURES, ALTERNATE_SIGN, NORM, COLUMNS, EXCLUDE],
    fit: with_hashes,
    ..COUNT_VECTORIZER
};

fn tokenizer(options: &Options) -> Result<Tokenizer> {
    let (words, lowercase) = (options.range(&NGRAM_RANGE), options.flag(&LOWERCASE));
    if words.iter().any(|count| count.fract() != 0.0 || !(1.0..=MOST_TERM_WORDS as f64).contains(count)) {
        refuse!("ngram_range must have two whole numbers from 1 to {MOST_TERM_WORDS}");
    }
    let listed = options
        .columns(&STOP_WORDS)
        .into_iter()
        .flatten()
        .map(|word| if lowercase { word.text.to_lowercase() } else { word.text });
    let english = ENGLISH.split(' ').filter(|_| options.is(&STOP_WORDS, "english")).map(str::to_owned);
    Ok(Tokenizer { lowercase, words: words.map(|count| count as usize), stop_words: listed.chain(english).collect() })
}

fn vectorized(training: &mut Training, source: &Source, coding: Coding, weights: Vec<f64>) -> Result<NodeId> {
    let (options, graph) = (training.options, &mut training.dataset.graph);
    let frequency = match (options.flag(&BINARY), options.flag(&SUBLINEAR_TF)) {
        (true, _) => Frequency::Presence,
        (_, true) => Frequency::Logarithm,
        _ => Frequency::Count,
    };
    let norm = match options.text(&NORM).as_deref() {
        Some("l2") => Norm::L2,
        Some("l1") => Norm::L1,
        _ => Norm::None,
    };
    let terms = Terms { tokenizer: tokenizer(options)?, coding, frequency, weights, norm, table: Default::default() };
    let texts = graph.cast(source.node, Utf8View);
    Ok(graph.add(Op::Terms(Arc::new(terms)), &[texts], sparse_type()))
}

fn with_hashes(training: &mut Training) -> Result<Fitted> {
    let (width, is_signed) =
        (training.options.count(&N_FEATURES).unwrap_or_default(), training.options.flag(&ALTERNATE_SIGN));
    let sources = training.raw;
    let column = |source| vectorized(training, source, Coding::Hashed { width, is_signed }, Vec::new());
    Ok(Fitted::new(sources.iter().map(column).collect::<Result<_>>()?, Vec::new()))
}

/// In ascending order.
fn vocabulary(training: &mut Training, source: &Source) -> Result<Vec<TermCount>> {
    let Training { dataset, options, .. } = training;
    let texts = dataset.graph.cast(source.node, Utf8View);
    let pass = Vocabulary(dataset.features(&[texts], None)?, tokenizer(options)?);
    let [least, most] = [&MIN_DF, &MAX_DF].map(|option| options.amount(option, dataset.rows()).unwrap_or_default());
    let found = dataset.run(&pass)?.0;
    if found.is_empty() {
        refuse!("column \"{}\" has no terms: no words of two letters or more, beyond stop words", source.name);
    }
    let mut terms = Vec::from_iter(found.into_values().filter(|term| (least..=most).contains(&(term.rows as f64))));
    if terms.is_empty() {
        refuse!("no term of column \"{}\" is left; lower min_df or raise max_df", source.name);
    }
    if let Some(most) = options.count(&MAX_FEATURES).filter(|&most| most < terms.len()) {
        let frequency = |term: &TermCount| Reverse(if options.flag(&BINARY) { term.rows } else { term.times });
        terms.select_nth_unstable_by(most, |a, b| (frequency(a), &a.term).cmp(&(frequency(b), &b.term)));
        terms.truncate(most);
    }
    terms.par_sort_unstable_by(|a, b| a.term.cmp(&b.term));
    Ok(terms)
}

fn with_vocabulary(training: &mut Training) -> Result<Fitted> {
    training.refuse_weight()?;
    let (rows, extra) = (training.dataset.rows() as f64, f64::from(training.options.flag(&SMOOTH_IDF)));
    let (mut outputs, mut indices, mut all_weights, uses_idf) =
        (Vec::new(), Vec::new(), Vec::new(), training.options.flag(&USE_IDF));
    for source in training.raw {
        let terms = vocabulary(training, source)?;
        let weights = Vec::from_iter(
            terms.iter().filter(|_| uses_idf).map(|term| ((rows + extra) / (term.rows as f64 + extra)).ln() + 1.0),
        );
        indices.extend((0..terms.len()).map(|index| index as f64));
        all_weights.extend(&weights);
        training.names.extend(terms.iter().map(|term| format!("{}={}", source.name, term.term).into()));
        let terms = Vec::from_iter(terms.into_iter().map(|term| String::from(term.term)));
        let column = vectorized(training, source, Coding::Listed(terms.clone()), weights)?;
        training.part_names.insert(column, terms.into());
        outputs.push(column);
    }
    let idf = uses_idf.then(|| Parameter::by_feature("idf", all_weights));
    Ok(Fitted::new(outputs, [Parameter::by_feature("vocabulary", indices)].into_iter().chain(idf).collect()))
}
