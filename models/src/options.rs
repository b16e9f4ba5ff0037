//! Typed options, checked before any work is done.

use std::fmt;

use crate::names::{Name, suggestion};
use crate::{Result, refuse};

/// An option's value as it was written.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Value>),
}

impl Value {
    /// One entry of `{label: weight}`, whose weight is positive.
    pub(crate) fn as_labelled_number(&self) -> Option<(&str, f64)> {
        let Value::List(pair) = self else { return None };
        match pair[..] {
            [Value::Text(ref label), Value::Integer(weight @ 1..)] => Some((label, weight as f64)),
            [Value::Text(ref label), Value::Float(weight)] if weight > 0.0 && weight.is_finite() => {
                Some((label, weight))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Null => f.write_str("NULL"),
            Value::Boolean(value) => value.fmt(f),
            Value::Integer(value) => value.fmt(f),
            Value::Float(value) => write!(f, "{value:?}"),
            Value::Text(text) => write!(f, "'{}'", text.replace('\'', "''")),
            Value::List(values) => {
                let values: Vec<String> = values.iter().map(Value::to_string).collect();
                write!(f, "[{}]", values.join(", "))
            }
        }
    }
}

/// What an option takes, and what it is when it is not given.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Flag(bool),
    /// A flag with no default.
    Switch,
    Count {
        least: i64,
        default: Option<i64>,
    },
    Between {
        least: i64,
        most: i64,
        default: Option<i64>,
    },
    Positive(f64),
    /// Positive, with no default.
    Size,
    /// Above 0 and up to 1, which is the default.
    Share,
    /// Strictly between 0 and 1.
    Inside(Option<f64>),
    /// A count, a share, or a rule such as the default's.
    Portion(Option<&'static str>),
    ClassWeights,
    NotNegative(f64),
    Fraction,
    /// The first is the default.
    Choice(&'static [&'static str]),
    Text,
    /// One ASCII character, or none.
    Character,
    Columns,
    Texts,
    Label,
}

impl Kind {
    pub fn default(self) -> Value {
        match self {
            Kind::Flag(default) => Value::Boolean(default),
            Kind::Share => Value::Float(1.0),
            Kind::Inside(Some(default)) => Value::Float(default),
            Kind::Portion(Some(rule)) => Value::Text(rule.into()),
            Kind::Count { default, .. } | Kind::Between { default, .. } => default.map_or(Value::Null, Value::Integer),
            Kind::Positive(default) | Kind::NotNegative(default) => Value::Float(default),
            Kind::Choice(choices) => Value::Text(choices[0].into()),
            _ => Value::Null,
        }
    }

    /// The value in its one form, if it is of this kind.
    fn accept(self, value: &Value) -> Option<Value> {
        let number = match *value {
            Value::Integer(value) => Some(value as f64),
            Value::Float(value) => Some(value).filter(|value| value.is_finite()),
            _ => None,
        };
        let is_text = |value: &Value| matches!(value, Value::Text(_));
        match (self, value) {
            (_, Value::Null) if self.default() == Value::Null => Some(Value::Null),
            (Kind::Portion(_), Value::Null) => Some(Value::Null),
            (Kind::Count { default: None, .. } | Kind::Inside(None) | Kind::Portion(None), Value::Text(auto))
                if auto == "auto" =>
            {
                Some(Value::Null)
            }
            (Kind::Count { least, .. }, &Value::Integer(count)) => (count >= least).then(|| value.clone()),
            (Kind::Between { least, most, .. }, Value::Integer(count)) => {
                (least..=most).contains(count).then(|| value.clone())
            }
            (Kind::Portion(_), Value::Integer(1..)) => Some(value.clone()),
            (Kind::Portion(_), Value::Text(rule)) => ["sqrt", "log2"].contains(&rule.as_str()).then(|| value.clone()),
            (Kind::Share | Kind::Portion(_), _) => number.filter(|&x| x > 0.0 && x <= 1.0).map(Value::Float),
            (Kind::Inside(_), _) => number.filter(|&x| x > 0.0 && x < 1.0).map(Value::Float),
            (Kind::ClassWeights, Value::Text(rule)) if rule == "balanced" => Some(value.clone()),
            (Kind::ClassWeights, Value::List(pairs)) => {
                pairs.iter().all(|pair| pair.as_labelled_number().is_some()).then(|| value.clone())
            }
            (Kind::Positive(_) | Kind::Size, _) => number.filter(|&x| x > 0.0).map(Value::Float),
            (Kind::NotNegative(_), _) => number.filter(|&x| x >= 0.0).map(Value::Float),
            (Kind::Fraction, _) => number.filter(|x| (0.0..=1.0).contains(x)).map(Value::Float),
            (Kind::Choice(choices), Value::Text(_) | Value::Null) => {
                let written = if let Value::Text(text) = value { text } else { "none" };
                let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(written))?;
                Some(Value::Text(choice.to_string()))
            }
            (Kind::Character, Value::Text(text)) if text == "\\t" => Some(Value::Text("\t".into())),
            (Kind::Character, Value::Text(text)) if text.len() <= 1 => Some(value.clone()),
            (Kind::Columns | Kind::Texts, Value::Text(_)) => Some(Value::List(vec![value.clone()])),
            (Kind::Columns | Kind::Texts, Value::List(names)) => names.iter().all(is_text).then(|| value.clone()),
            (Kind::Text, Value::Text(text)) if !text.is_empty() => Some(value.clone()),
            (Kind::Label, Value::List(_)) => None,
            (Kind::Flag(_) | Kind::Switch, Value::Boolean(_)) | (Kind::Label, _) => Some(value.clone()),
            _ => None,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Flag(_) | Kind::Switch => f.write_str("true or false"),
            Kind::Count { least, .. } => write!(f, "a whole number of {least} or more"),
            Kind::Between { least, most, .. } => write!(f, "a whole number from {least} to {most}"),
            Kind::Share => f.write_str("a number above 0 and up to 1"),
            Kind::Inside(_) => f.write_str("a number between 0 and 1"),
            Kind::Portion(_) => f.write_str("a count, a share up to 1.0, 'sqrt' or 'log2'"),
            Kind::ClassWeights => f.write_str("'balanced', or labels with positive weights as in {'yes': 5}"),
            Kind::Positive(_) | Kind::Size => f.write_str("a number above 0"),
            Kind::NotNegative(_) => f.write_str("a number of 0 or more"),
            Kind::Fraction => f.write_str("a number from 0 to 1"),
            Kind::Choice(choices) => write!(f, "one of '{}'", choices.join("', '")),
            Kind::Text => f.write_str("a name"),
            Kind::Columns => f.write_str("a list of column names"),
            Kind::Character => f.write_str("one ASCII character"),
            Kind::Texts => f.write_str("a list of strings"),
            Kind::Label => f.write_str("a label"),
        }
    }
}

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
            match spec.kind.accept(&value) {
                Some(value) => given.push((spec.names[0], value)),
                None => refuse!("{owner}'s option {name} must be {}, not {value}", spec.kind),
            }
        }
        Ok(Options { specs, given })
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

    pub fn columns(&self, option: &OptionSpec) -> Option<Vec<Name>> {
        let Value::List(values) = self.get(option) else {
            return None;
        };
        let name = |value| if let Value::Text(text) = value { Some(Name::bare(text)) } else { None };
        values.into_iter().map(name).collect()
    }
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
pub(crate) const SEED: OptionSpec = OptionSpec {
    names: &["seed", "random_state"],
    kind: Kind::Count { least: 0, default: Some(0) },
    about: "Decides every random choice, where the algorithm makes any.",
};
