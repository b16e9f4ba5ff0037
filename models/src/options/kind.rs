//! The kinds of options.

use std::fmt;

use super::{Search, Value};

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
    /// Positive, or one of these rules. The default is 1.
    SizeOrRule(&'static [&'static str]),
    /// Above 0 and up to 1, which is the default.
    Share,
    /// Strictly between 0 and 1.
    Inside(Option<f64>),
    /// A count, a share, or a rule such as the default's.
    Portion(Option<&'static str>),
    ClassWeights,
    NotNegative(f64),
    Number(Option<f64>),
    /// From 0 to 1.
    Fraction(Option<f64>),
    /// Two numbers in ascending order.
    Range([f64; 2]),
    /// A whole number counts, and a float is a share. One of the two may be the default.
    CountOrShare {
        count: Option<i64>,
        share: Option<f64>,
    },
    Shares,
    /// Numbers above 0.
    Sizes,
    NamedNumbers,
    NamedChoices(&'static [&'static str]),
    Expression,
    StopWords,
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
            Kind::Share | Kind::SizeOrRule(_) => Value::Float(1.0),
            Kind::Inside(Some(default))
            | Kind::Number(Some(default))
            | Kind::Fraction(Some(default))
            | Kind::CountOrShare { share: Some(default), .. } => Value::Float(default),
            Kind::CountOrShare { count: Some(default), .. } => Value::Integer(default),
            Kind::Range(ends) => Value::List(ends.map(Value::Float).into()),
            Kind::Portion(Some(rule)) => Value::Text(rule.into()),
            Kind::Count { default, .. } | Kind::Between { default, .. } => default.map_or(Value::Null, Value::Integer),
            Kind::Positive(default) | Kind::NotNegative(default) => Value::Float(default),
            Kind::Choice(choices) => Value::Text(choices[0].into()),
            _ => Value::Null,
        }
    }

    /// The search with each value in its one form, if all are of this kind.
    pub(super) fn accept_search(self, search: &Search) -> Option<Search> {
        match *search {
            Search::Grid(ref values) if values.is_empty() => None,
            Search::Grid(ref values) => {
                values.iter().map(|value| self.accept(value)).collect::<Option<_>>().map(Search::Grid)
            }
            Search::Uniform { ref ends, is_logarithmic } => {
                let [low, high] = &ends[..] else { return None };
                let (from, to) = (low.as_number()?, high.as_number()?);
                // A draw is never at an end, so a float's ends may be just outside what it takes.
                let inside = [from.next_up(), to.next_down()].map(|end| self.accept(&Value::Float(end)));
                let ends = match ([low, high].map(|end| self.accept(end)), inside) {
                    ([Some(low @ Value::Integer(_)), Some(high @ Value::Integer(_))], _) => vec![low, high],
                    (_, [Some(_), Some(_)]) => vec![Value::Float(from), Value::Float(to)],
                    _ => return None,
                };
                (from < to && (from > 0.0 || !is_logarithmic)).then_some(Search::Uniform { ends, is_logarithmic })
            }
        }
    }

    /// `{name: value}` with values of this kind, and no name twice.
    fn accept_named(self, pairs: &[Value]) -> Option<Value> {
        let mut names = std::collections::HashSet::new();
        let accepted = |pair: &Value| {
            let (name, value) = pair.as_named().filter(|(name, _)| names.insert(name.to_lowercase()))?;
            Some(Value::List(vec![Value::Text(name.into()), self.accept(value)?]))
        };
        pairs.iter().map(accepted).collect::<Option<_>>().map(Value::List)
    }

    /// The value in its one form, if it is of this kind.
    pub(super) fn accept(self, value: &Value) -> Option<Value> {
        let number = value.as_number();
        let is_text = |value: &Value| matches!(value, Value::Text(_));
        match (self, value) {
            (_, Value::Search(_)) => None,
            (_, Value::Null) if self.default() == Value::Null => Some(Value::Null),
            (Kind::Portion(_), Value::Null) => Some(Value::Null),
            (
                Kind::Count { default: None, .. }
                | Kind::Inside(None)
                | Kind::Portion(None)
                | Kind::Number(None)
                | Kind::Size,
                Value::Text(auto),
            ) if auto == "auto" => Some(Value::Null),
            (Kind::Count { least, .. }, &Value::Integer(count)) => (count >= least).then(|| value.clone()),
            (Kind::Between { least, most, .. }, Value::Integer(count)) => {
                (least..=most).contains(count).then(|| value.clone())
            }
            (Kind::Portion(_) | Kind::CountOrShare { .. }, Value::Integer(1..)) => Some(value.clone()),
            (Kind::SizeOrRule(rules), Value::Text(_)) => Kind::Choice(rules).accept(value),
            (Kind::SizeOrRule(_), _) => Kind::Positive(1.0).accept(value),
            (Kind::Portion(_), Value::Text(rule)) => ["sqrt", "log2"].contains(&rule.as_str()).then(|| value.clone()),
            (Kind::Share | Kind::Portion(_), _) => number.filter(|&x| x > 0.0 && x <= 1.0).map(Value::Float),
            (Kind::Inside(_), _) => number.filter(|&x| x > 0.0 && x < 1.0).map(Value::Float),
            (Kind::ClassWeights, Value::Text(rule)) if rule == "balanced" => Some(value.clone()),
            (Kind::ClassWeights, Value::List(pairs)) => {
                pairs.iter().all(|pair| pair.as_labelled_number().is_some()).then(|| value.clone())
            }
            (Kind::Positive(_) | Kind::Size, _) => number.filter(|&x| x > 0.0).map(Value::Float),
            (Kind::NotNegative(_), _) => number.filter(|&x| x >= 0.0).map(Value::Float),
            (Kind::Fraction(_) | Kind::CountOrShare { .. }, _) => {
                number.filter(|x| (0.0..=1.0).contains(x)).map(Value::Float)
            }
            (Kind::Number(_), _) => number.map(Value::Float),
            (Kind::Range(_), Value::List(ends)) => match &ends[..] {
                [low, high] if low.as_number()? <= high.as_number()? => Some(value.clone()),
                _ => None,
            },
            (Kind::Shares, Value::List(shares)) => shares
                .iter()
                .map(|share| Kind::Fraction(Some(0.0)).accept(share))
                .collect::<Option<_>>()
                .map(Value::List),
            (Kind::Sizes, Value::List(sizes)) => {
                sizes.iter().map(|size| Kind::Positive(1.0).accept(size)).collect::<Option<_>>().map(Value::List)
            }
            (Kind::NamedNumbers, Value::List(pairs)) => Kind::Number(Some(0.0)).accept_named(pairs),
            (Kind::NamedChoices(choices), Value::List(pairs)) => Kind::Choice(choices).accept_named(pairs),
            (Kind::StopWords, Value::Text(language)) => (language == "english").then(|| value.clone()),
            (Kind::Choice(choices), Value::Text(_) | Value::Null) => {
                let written = if let Value::Text(text) = value { text } else { "none" };
                let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(written))?;
                Some(Value::Text(choice.to_string()))
            }
            (Kind::Character, Value::Text(text)) if text == "\\t" => Some(Value::Text("\t".into())),
            (Kind::Character, Value::Text(text)) if text.len() <= 1 => Some(value.clone()),
            (Kind::Columns | Kind::Texts, Value::Text(_)) => Some(Value::List(vec![value.clone()])),
            (Kind::Columns | Kind::Texts | Kind::StopWords, Value::List(names)) => {
                names.iter().all(is_text).then(|| value.clone())
            }
            (Kind::Text | Kind::Expression, Value::Text(text)) if !text.is_empty() => Some(value.clone()),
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
            Kind::SizeOrRule(rules) => write!(f, "{}, or {}", Kind::Positive(1.0), Kind::Choice(rules)),
            Kind::Portion(_) => f.write_str("a count, a share up to 1.0, 'sqrt' or 'log2'"),
            Kind::ClassWeights => f.write_str("'balanced', or labels with positive weights as in {'yes': 5}"),
            Kind::Positive(_) | Kind::Size => f.write_str("a number above 0"),
            Kind::NotNegative(_) => f.write_str("a number of 0 or more"),
            Kind::Number(_) => f.write_str("a number"),
            Kind::Fraction(_) => f.write_str("a number from 0 to 1"),
            Kind::Range(_) => f.write_str("two numbers in ascending order, as in [1, 2]"),
            Kind::CountOrShare { .. } => f.write_str("a count, or a share from 0.0 to 1.0"),
            Kind::Shares => f.write_str("a list of numbers from 0 to 1"),
            Kind::Sizes => f.write_str("a list of numbers above 0"),
            Kind::NamedNumbers => f.write_str("distinct names with numbers, as in {a: 1, b: -0.5}"),
            Kind::NamedChoices(choices) => {
                write!(f, "distinct names with {}, as in {{a: '{}'}}", Kind::Choice(choices), choices[1])
            }
            Kind::Expression => f.write_str("a SQL expression in quotes"),
            Kind::StopWords => f.write_str("'english', or a list of strings"),
            Kind::Choice(choices) => write!(f, "one of '{}'", choices.join("', '")),
            Kind::Text => f.write_str("a name"),
            Kind::Columns => f.write_str("a list of column names"),
            Kind::Character => f.write_str("one ASCII character"),
            Kind::Texts => f.write_str("a list of strings"),
            Kind::Label => f.write_str("a label"),
        }
    }
}
