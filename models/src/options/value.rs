//! Options' values.

use std::fmt;

/// An option's value as it was written.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Value>),
    Search(Search),
}

/// The values that validation chooses among.
#[derive(Clone, Debug, PartialEq)]
pub enum Search {
    Grid(Vec<Value>),
    /// Between two numbers. Once checked, they are both integers for an option that counts.
    Uniform {
        ends: Vec<Value>,
        is_logarithmic: bool,
    },
}

impl Search {
    /// `function(arguments)`, if that is a search.
    pub fn named(function: &str, arguments: Vec<Value>) -> Option<Search> {
        match &*function.to_ascii_lowercase() {
            "grid" => Some(Search::Grid(arguments)),
            "uniform" => Some(Search::Uniform { ends: arguments, is_logarithmic: false }),
            "loguniform" => Some(Search::Uniform { ends: arguments, is_logarithmic: true }),
            _ => None,
        }
    }

    /// A grid's values, or a distribution's ends.
    pub(crate) fn values(&self) -> &[Value] {
        let (Search::Grid(values) | Search::Uniform { ends: values, .. }) = self;
        values
    }

    /// The value that lies at a fraction strictly between 0 and 1.
    pub(crate) fn at(&self, fraction: f64) -> Value {
        let between = |low: f64, high: f64| match self {
            Search::Uniform { is_logarithmic: true, .. } => (low.ln() + fraction * (high.ln() - low.ln())).exp(),
            _ => low + fraction * (high - low),
        };
        match (self, self.values()) {
            (Search::Uniform { .. }, &[Value::Integer(low), Value::Integer(high)]) => {
                Value::Integer((between(low as f64, high as f64 + 1.0).floor() as i64).clamp(low, high))
            }
            (Search::Uniform { .. }, &[Value::Float(low), Value::Float(high)]) => {
                Value::Float(between(low, high).clamp(low, high))
            }
            (_, values) => values[(fraction * values.len() as f64) as usize].clone(),
        }
    }
}

fn listed(values: &[Value]) -> String {
    Vec::from_iter(values.iter().map(Value::to_string)).join(", ")
}

impl Value {
    pub(crate) fn as_number(&self) -> Option<f64> {
        match *self {
            Value::Integer(value) => Some(value as f64),
            Value::Float(value) => Some(value).filter(|value| value.is_finite()),
            _ => None,
        }
    }

    /// As the label of that value is written.
    pub(crate) fn as_label(&self) -> Option<String> {
        match self {
            Value::Null => None,
            Value::Text(text) => Some(text.clone()),
            Value::Float(number) => Some(number.to_string()),
            other => Some(other.to_string()),
        }
    }

    /// One entry of `{name: value}`.
    pub(crate) fn as_named(&self) -> Option<(&str, &Value)> {
        let Value::List(pair) = self else { return None };
        if let [Value::Text(name), value] = &pair[..] { Some((name, value)) } else { None }
    }

    /// One entry of `{label: weight}`, whose weight is positive.
    pub(crate) fn as_labelled_number(&self) -> Option<(&str, f64)> {
        let (label, weight) = self.as_named()?;
        Some((label, weight.as_number().filter(|&weight| weight > 0.0)?))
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
            Value::List(values) => write!(f, "[{}]", listed(values)),
            Value::Search(Search::Grid(values)) => write!(f, "grid({})", listed(values)),
            Value::Search(Search::Uniform { ends, is_logarithmic }) => {
                write!(f, "{}uniform({})", if *is_logarithmic { "log" } else { "" }, listed(ends))
            }
        }
    }
}
