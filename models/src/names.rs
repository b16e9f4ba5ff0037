//! Finds what a user means by a name.

use std::fmt;

use crate::{Result, refuse};

/// Below this similarity a name is no help as a suggestion.
const LEAST_SIMILARITY: f64 = 0.3;

/// A name as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub text: String,
    pub quoted: bool,
}

impl Name {
    pub fn bare(text: impl Into<String>) -> Name {
        Name { text: text.into(), quoted: false }
    }

    /// The positions of the exact matches. Failing those, an unquoted name matches in any case.
    pub fn matches<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Vec<usize> {
        let positions = |is_match: &dyn Fn(&str) -> bool| -> Vec<usize> {
            let numbered = names.clone().enumerate();
            numbered.filter(|(_, name)| is_match(name)).map(|(position, _)| position).collect()
        };
        let exact = positions(&|name| name == self.text);
        if !exact.is_empty() || self.quoted {
            return exact;
        }
        let lower = self.text.to_lowercase();
        positions(&|name| name.to_lowercase() == lower)
    }

    /// The position of the one match among `names`, which are each a `what`.
    pub fn find<'a>(&self, what: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
        match self.matches(names.clone())[..] {
            [only] => Ok(only),
            [] => refuse!("there is no {what} {self}{}", suggestion(&self.text, names)),
            _ => refuse!("more than one {what} is named {self}"),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.text)
    }
}

/// The end of an error message: the nearest of `names`, if any is near.
pub fn suggestion<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> String {
    let wanted = wanted.to_lowercase();
    let similarity = |name: &str| strsim::normalized_damerau_levenshtein(&wanted, &name.to_lowercase());
    let nearest = (names.map(|name| (similarity(name), name)))
        .filter(|(similarity, _)| *similarity >= LEAST_SIMILARITY)
        .min_by(|a, b| b.0.total_cmp(&a.0));
    nearest.map_or(String::new(), |(_, name)| format!("; did you mean \"{name}\"?"))
}

/// Whether one slip of the fingers turns `meant` into `written`.
pub fn is_typo(written: &str, meant: &str) -> bool {
    strsim::osa_distance(written, meant) == 1
}

/// Tells equal names apart: the second `x` becomes `x_2`.
pub(crate) fn numbered(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut taken = std::collections::HashSet::new();
    let distinct = |name: String| {
        let mut candidates = [name.clone()].into_iter().chain((2..).map(|n| format!("{name}_{n}")));
        candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default()
    };
    names.into_iter().map(distinct).collect()
}

/// A label as the end of a column's name.
pub(crate) fn as_suffix(label: &str) -> String {
    let plain = |c: char| if c.is_alphanumeric() { c } else { '_' };
    label.to_lowercase().chars().map(plain).collect()
}
