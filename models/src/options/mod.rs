//! Typed options, checked before any work is done.

mod kind;
mod value;

use std::fmt;

pub use kind::Kind;
pub use value::{Search, Value};

use crate::names::{Name, suggestion};
use crate::{Result, refuse};

/// The most combinations of options that one statement may try.
pub(crate) const MOST_TRIALS: usize = 10_000;

#[derive(Clone, Copy, Debug)]
pub struct OptionSpec {
    /// Ours first, then any that scikit-learn has for it.
    pub names: &'static [&'static str],
    pub kind: Kind,
    pub about: &'static str,
}

impl OptionSpec {
    pub const fn new(names: &'static [&'static str], kind: Kind, about: &'static str) -> OptionSpec {
        OptionSpec { names, kind, about }
    }
}

/// Checked values for a list of [`OptionSpec`]s.
#[derive(Clone, Debug)]
pub struct Options {
    specs: &'static [OptionSpec],
    given: Vec<(&'static str, Value)>,
}

impl Options {
    /// `owner` is what takes the options, for messages.
    pub fn check(owner: &str, specs: &'static [OptionSpec], written: Vec<(String, Value)>) -> Result<Options> {
        let options = Options::check_with_searches(owner, specs, written)?;
        options.refuse_searches(owner)?;
        Ok(options)
    }

    pub(crate) fn defaults(specs: &'static [OptionSpec]) -> Options {
        Options { specs, given: Vec::new() }
    }

    pub fn refuse_searches(&self, owner: &str) -> Result<()> {
        match self.searches().next() {
            Some((name, _)) => {
                refuse!("{owner}'s option {name} is a search, which only TRAIN ... VALIDATE can choose from")
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_with_searches(
        owner: &str,
        specs: &'static [OptionSpec],
        written: Vec<(String, Value)>,
    ) -> Result<Options> {
        let mut given: Vec<(&'static str, Value)> = Vec::new();
        for (name, value) in written {
            let name = name.to_lowercase();
            let Some(spec) = specs.iter().find(|spec| spec.names.contains(&&*name)) else {
                let known: Vec<&str> = specs.iter().map(|spec| spec.names[0]).collect();
                refuse!(
                    "{owner} has no option \"{name}\"{} (it takes: {})",
                    suggestion(&name, known.iter().copied()),
                    if known.is_empty() { "none".into() } else { known.join(", ") }
                );
            };
            if given.iter().any(|(earlier, _)| *earlier == spec.names[0]) {
                refuse!("{owner}'s option {} is given twice", spec.names[0]);
            }
            let (accepted, hint) = match &value {
                Value::Search(_)
                    if matches!(
                        spec.kind,
                        Kind::Columns | Kind::Text | Kind::Expression | Kind::NamedNumbers | Kind::NamedChoices(_)
                    ) || name == POS_LABEL.names[0] =>
                {
                    refuse!("{owner}'s option {name} says what the data means, and cannot be searched")
                }
                Value::Search(search @ Search::Uniform { .. }) => (
                    spec.kind.accept_search(search).map(Value::Search),
                    "; a distribution takes a low end and a higher one, both above 0 for loguniform",
                ),
                Value::Search(search) => (spec.kind.accept_search(search).map(Value::Search), ""),
                plain => (spec.kind.accept(plain), ""),
            };
            match accepted {
                Some(value) => given.push((spec.names[0], value)),
                None => refuse!("{owner}'s option {name} must be {}, not {value}{hint}", spec.kind),
            }
        }
        Ok(Options { specs, given })
    }

    pub(crate) fn searches(&self) -> impl Iterator<Item = (&'static str, &Search)> {
        self.given
            .iter()
            .filter_map(|(name, value)| if let Value::Search(search) = value { Some((*name, search)) } else { None })
    }

    /// With the next of `chosen` for each search.
    pub(crate) fn choosing<'a>(&self, chosen: &mut impl Iterator<Item = &'a Value>) -> Options {
        let mut options = self.clone();
        let searches = options.given.iter_mut().filter(|given| matches!(given.1, Value::Search(_)));
        searches.zip(chosen).for_each(|(given, value)| given.1 = value.clone());
        options
    }

    /// Each combination of the searches' [`Search::values`]. A plan must have room for them all.
    pub(crate) fn extremes(&self) -> Result<Vec<Options>> {
        let searches = Vec::from_iter(self.searches().map(|(_, search)| search));
        Ok(combinations(&searches)?.iter().map(|chosen| self.choosing(&mut chosen.iter())).collect())
    }

    pub(crate) fn is_given(&self, option: &OptionSpec) -> bool {
        self.given.iter().any(|given| given.0 == option.names[0])
    }

    /// NULL for an option that has no value, or that the owner does not take.
    pub fn get(&self, option: &OptionSpec) -> Value {
        let name = option.names[0];
        match self.given.iter().find(|given| given.0 == name) {
            Some((_, value)) => value.clone(),
            None => self.specs.iter().find(|spec| spec.names[0] == name).map_or(Value::Null, |own| own.kind.default()),
        }
    }

    /// Every option that has a value, given or not, with that value as SQL.
    pub(crate) fn in_force(&self) -> Vec<(String, String)> {
        let all = self.specs.iter().map(|spec| (spec.names[0], self.get(spec)));
        all.filter(|(_, value)| *value != Value::Null).map(|(name, value)| (name.into(), value.to_string())).collect()
    }

    pub fn flag(&self, option: &OptionSpec) -> bool {
        self.get(option) == Value::Boolean(true)
    }

    pub fn count(&self, option: &OptionSpec) -> Option<usize> {
        match self.get(option) {
            Value::Integer(count) => usize::try_from(count).ok(),
            _ => None,
        }
    }

    pub fn number(&self, option: &OptionSpec) -> Option<f64> {
        match self.get(option) {
            Value::Float(number) => Some(number),
            _ => None,
        }
    }

    pub fn text(&self, option: &OptionSpec) -> Option<String> {
        match self.get(option) {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn is(&self, option: &OptionSpec, choice: &str) -> bool {
        self.text(option).is_some_and(|text| text == choice)
    }

    pub(crate) fn numbers(&self, option: &OptionSpec) -> Vec<f64> {
        if let Value::List(values) = self.get(option) {
            values.iter().filter_map(Value::as_number).collect()
        } else {
            Vec::new()
        }
    }

    pub(crate) fn named(&self, option: &OptionSpec) -> Vec<(String, Value)> {
        let Value::List(pairs) = self.get(option) else { return Vec::new() };
        pairs.iter().filter_map(Value::as_named).map(|(name, value)| (name.into(), value.clone())).collect()
    }

    pub(crate) fn range(&self, option: &OptionSpec) -> [f64; 2] {
        self.numbers(option).try_into().unwrap_or_default()
    }

    /// What a [`Kind::CountOrShare`] comes to.
    pub(crate) fn amount(&self, option: &OptionSpec, whole: usize) -> Option<f64> {
        self.number(option).map(|share| share * whole as f64).or(self.count(option).map(|count| count as f64))
    }

    pub fn seed(&self) -> u64 {
        self.count(&SEED).unwrap_or_default() as u64
    }

    pub fn columns(&self, option: &OptionSpec) -> Option<Vec<Name>> {
        let Value::List(values) = self.get(option) else {
            return None;
        };
        let name = |value| if let Value::Text(text) = value { Some(Name::bare(text)) } else { None };
        values.into_iter().map(name).collect()
    }
}

/// One of [`Search::values`] from each search, in every way. The last search varies fastest.
pub(crate) fn combinations(searches: &[&Search]) -> Result<Vec<Vec<Value>>> {
    let mut all = vec![Vec::new()];
    for values in searches.iter().map(|search| search.values()) {
        if all.len() * values.len() > MOST_TRIALS {
            refuse!(
                "the grids have over {MOST_TRIALS} combinations; make them smaller, or draw some with VALIDATE (n_iter => ...)"
            );
        }
        all = all
            .iter()
            .flat_map(|earlier| values.iter().map(move |value| [&earlier[..], std::slice::from_ref(value)].concat()))
            .collect();
    }
    Ok(all)
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given: Vec<String> = self.given.iter().map(|(name, value)| format!("{name} => {value}")).collect();
        f.write_str(&given.join(", "))
    }
}

pub(crate) const COLUMNS: OptionSpec =
    OptionSpec { names: &["columns"], kind: Kind::Columns, about: "Use exactly these columns." };
pub(crate) const EXCLUDE: OptionSpec =
    OptionSpec { names: &["exclude"], kind: Kind::Columns, about: "Leave these columns alone." };
pub(crate) const CATEGORICAL_FEATURES: OptionSpec = OptionSpec {
    names: &["categorical_features"],
    kind: Kind::Columns,
    about: "Treat these columns as categories, as strings are.",
};
pub(crate) const POS_LABEL: OptionSpec = OptionSpec {
    names: &["pos_label"],
    kind: Kind::Label,
    about: "The positive one of two classes. By default the greater number, true, or the rarer string.",
};
pub const SEED: OptionSpec = OptionSpec {
    names: &["seed", "random_state"],
    kind: Kind::Count { least: 0, default: Some(0) },
    about: "Decides every random choice, where the algorithm makes any.",
};
pub(crate) const CLASS_WEIGHT: OptionSpec = OptionSpec::new(
    &["class_weight"],
    Kind::ClassWeights,
    "What each class's rows are multiplied by. 'balanced' gives every class the same total.",
);
