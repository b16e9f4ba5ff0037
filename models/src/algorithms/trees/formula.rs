//! Boosts the parameters of a user's formula, by damped Gauss-Newton steps on its squared error.

use arrow::array::{Array, AsArray};
use arrow::datatypes::Float64Type;
use arrow::util::display::array_value_to_string;
use warpframe_kernels::Error::{Arrow, Data, Function};
use warpframe_kernels::program::{Comparison, NodeId, Op, Program};

use super::booster::boosting_options;
use super::parametric::{Axis, Slopes, boost, fit_constants, losses, means};
use crate::calculus::{Term, Terms, operation_name};
use crate::names::Name;
use crate::options::{Kind, OptionSpec, Options, Value};
use crate::registry::{Algorithm, Fitted, Inputs, Task, Training};
use crate::{Error, Result, refuse};

const MOST_PARAMETERS: usize = 16;
/// A parameter whose share of the squared Jacobian is below this has no effect yet, which says nothing of its units.
const LEAST_EFFECT: f64 = 1e-24;
/// A leaf moves a linked parameter's logarithm or log-odds by at most this, before the learning rate.
const MOST_LINKED_STEP: f64 = 1.0;

pub(crate) const FORMULA: OptionSpec = OptionSpec::new(
    &["formula"],
    Kind::Expression,
    "What is predicted, in terms of columns and parameters. Its columns are features only if FEATURES names them.",
);
const INIT: OptionSpec =
    OptionSpec::new(&["init"], Kind::NamedNumbers, "Each parameter, with a first guess of its value.");
const LINKS: OptionSpec = OptionSpec::new(
    &["links"],
    Kind::NamedChoices(&["identity", "log", "logit"]),
    "What trees learn in a parameter's place: 'log' keeps it above 0, and 'logit' between 0 and 1.",
);
const DAMPING: OptionSpec = OptionSpec::new(
    &["damping"],
    Kind::Positive(0.1),
    "Shortens the steps of rows in which the parameters matter little. In a usual row the squared Jacobian is 1.",
);

pub(crate) static FORMULA_BOOSTING: Algorithm = Algorithm {
    names: &["formula_boosting"],
    about: "Boosted trees for each parameter of a formula, for its squared error. Predicts the formula and its parameters. \
            Learns `feature_importances` and `n_estimators`, the rounds kept.",
    task: Task::Formula,
    options: boosting_options!(depth 3, gamma 0.0, FORMULA, INIT, LINKS, DAMPING),
    inputs: Inputs::Numbered,
    effort: 300.0,
    fit,
};

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Identity,
    Log,
    Logit,
}

pub(crate) struct Unknown {
    pub name: String,
    link: Link,
    /// Through its link.
    start: f64,
}

pub(crate) fn unknowns(options: &Options) -> Result<Vec<Unknown>> {
    let (starts, links) = (options.named(&INIT), options.named(&LINKS));
    if starts.is_empty() || options.text(&FORMULA).is_none() {
        refuse!(
            "formula_boosting needs a formula and its parameters, as in (formula => 'a * x + b', init => {{a: 1, b: 0}})"
        );
    } else if starts.len() > MOST_PARAMETERS {
        refuse!("the formula has {} parameters, and the limit is {MOST_PARAMETERS}", starts.len());
    }
    let mut chosen = vec![Link::Identity; starts.len()];
    for (name, link) in links {
        chosen[Name::bare(name).find("parameter", starts.iter().map(|start| &*start.0))?] = match link {
            Value::Text(link) if link == "log" => Link::Log,
            Value::Text(link) if link == "logit" => Link::Logit,
            _ => Link::Identity,
        };
    }
    let unknown = |((name, value), link): ((String, Value), Link)| {
        let value = value.as_number().unwrap_or_default();
        let start = match link {
            Link::Log if value <= 0.0 => refuse!("the link 'log' needs {name} to start above 0, not at {value}"),
            Link::Logit if value <= 0.0 || value >= 1.0 => {
                refuse!("the link 'logit' needs {name} to start between 0 and 1, not at {value}")
            }
            Link::Identity => value,
            Link::Log => value.ln(),
            Link::Logit => (value / (1.0 - value)).ln(),
        };
        Ok(Unknown { name, link, start })
    };
    starts.into_iter().zip(chosen).map(unknown).collect()
}

struct Formula<'a> {
    /// Of the parameters, and then of the columns.
    program: &'a Program,
    unknowns: Vec<Unknown>,
}

impl Formula<'_> {
    /// Its value, and then its parameters.
    fn values<'g>(&self, raw: &[Term<'g>], columns: &[NodeId]) -> Vec<Term<'g>> {
        let linked = |(unknown, &raw): (&Unknown, &Term<'g>)| match unknown.link {
            Link::Identity => raw,
            Link::Log => raw.exp(),
            Link::Logit => 1.0 / (1.0 + (-raw).exp()),
        };
        let (terms, parameters) = (raw[0].terms, Vec::from_iter(self.unknowns.iter().zip(raw).map(linked)));
        let inputs = Vec::from_iter(parameters.iter().map(|term| term.node).chain(columns.iter().copied()));
        let value = terms.add(|graph| graph.inline(self.program, &inputs)[0]);
        [terms.of(value.node)].into_iter().chain(parameters).collect()
    }

    /// Its value, and its derivative by each raw parameter.
    fn jacobian<'g>(&self, raw: &[Term<'g>], columns: &[NodeId]) -> Result<(Term<'g>, Vec<Term<'g>>)> {
        let value = self.values(raw, columns)[0];
        let derivative = |(Unknown { name, .. }, &raw): (&Unknown, &Term<'g>)| match value.derivative(raw) {
            Ok(Some(derivative)) => Ok(derivative),
            Ok(None) => {
                refuse!("the formula does not change smoothly with its parameter {name}, so nothing can learn that")
            }
            Err(operation) => refuse!("the formula cannot be differentiated by {name}, which goes into {operation}"),
        };
        Ok((value, self.unknowns.iter().zip(raw).map(derivative).collect::<Result<_>>()?))
    }

    /// Finds a row in which it or a derivative is not finite, and the operation where that begins.
    fn explain_start(&self, training: &Training, columns: &[NodeId]) -> Result<String> {
        let mut rows = training.dataset.fork();
        let terms = Terms::on(&mut rows.graph);
        let starts = Vec::from_iter(self.unknowns.iter().map(|unknown| terms.number(unknown.start)));
        let (value, jacobian) = self.jacobian(&starts, columns)?;
        let suspects = Vec::from_iter([value].into_iter().chain(jacobian).map(|term| (term.node, (term * 0.0).node)));
        for (at, (mut node, zeroed)) in suspects.into_iter().enumerate() {
            let mut rows = rows.fork();
            let zero = Terms::on(&mut rows.graph).number(0.0).node;
            let is_bad = rows.graph.compare(Comparison::Distinct, zeroed, zero);
            rows.filter(is_bad)?;
            if rows.rows() == 0 {
                continue;
            }
            let first = |node| Ok::<_, Error>(rows.fetch(&[node], &[0])?.remove(0));
            let shown = |node| {
                first(node).and_then(|value| {
                    Ok(if value.is_null(0) { "NULL".into() } else { array_value_to_string(&value, 0)? })
                })
            };
            let each = training
                .given
                .iter()
                .zip(columns)
                .map(|(source, &node)| Ok(format!(", {} = {}", source.name, shown(node)?)));
            let place = format!(
                "in {} of the rows{}",
                rows.rows(),
                each.collect::<Result<String>>()?.replacen(',', ", such as where", 1)
            );
            if at > 0 {
                return Ok(format!("its derivative by {} is {} {place}", self.unknowns[at - 1].name, shown(node)?));
            }
            let is_bad = |node: &NodeId| {
                let is_infinite = |value: &dyn Array| {
                    value.as_primitive_opt::<Float64Type>().is_some_and(|x| !x.value(0).is_finite())
                };
                first(*node).is_ok_and(|value| value.is_null(0) || is_infinite(&value))
            };
            while !columns.contains(&node)
                && !matches!(rows.graph[node].op, Op::If)
                && let Some(cause) = rows.graph[node].args.iter().copied().find(is_bad)
            {
                node = cause;
            }
            let cause = if columns.contains(&node) { "a column".into() } else { operation_name(&rows.graph[node]) };
            return Ok(format!("{cause} gives {} {place}", shown(node)?));
        }
        Ok("its error is too large to square".into())
    }
}

fn fit(training: &mut Training) -> Result<Fitted> {
    let Some(program) = training.formula else { refuse!("the formula has not been planned") };
    let (formula, target) = (Formula { program, unknowns: unknowns(training.options)? }, training.number()?.node);
    let known = Vec::from_iter([target].into_iter().chain(training.given.iter().map(|source| source.node)));
    let axis = |unknown: &Unknown| match unknown.link {
        Link::Identity => Axis::free(unknown.start),
        _ => Axis { most_step: MOST_LINKED_STEP, ..Axis::free(unknown.start) },
    };
    let mut axes = Vec::from_iter(formula.unknowns.iter().map(axis));

    let squared_error = losses(|raw, known| {
        let (value, jacobian) = formula.jacobian(raw, &known[1..])?;
        let (error, places) = (
            value - value.terms.of(known[0]),
            (0..raw.len()).flat_map(|row| (0..=row).map(move |column| [row, column])),
        );
        Ok(Slopes {
            loss: error.squared() / 2.0,
            gradients: jacobian.iter().map(|&slope| error * slope).collect(),
            curvature: places.map(|[row, column]| ([row, column], jacobian[row] * jacobian[column])).collect(),
        })
    });
    let first = match means(training, &axes, &known, &squared_error) {
        Ok(Some(first)) => first,
        Ok(None) => {
            refuse!("the formula is not finite at its start: {}", formula.explain_start(training, &known[1..])?)
        }
        Err(Error::Kernel(why @ (Function(_) | Arrow(_) | Data(_)))) => {
            let why = why.to_string();
            refuse!("the formula fails at its start: {}", why.rsplit("error: ").next().unwrap_or_default())
        }
        Err(other) => return Err(other),
    };
    let best = fit_constants(training, &mut axes, first, &known, &squared_error)?;

    let usual: f64 = (0..axes.len()).map(|at| best.curvature[(at, at)]).sum();
    if usual == 0.0 {
        refuse!("the formula's derivatives are all 0 at its start, so nothing can move its parameters; change init");
    }
    // In units that give all parameters the same effect, none takes the others' steps.
    for (at, axis) in axes.iter_mut().enumerate() {
        let own = Some(best.curvature[(at, at)]).filter(|&own| own > LEAST_EFFECT * usual).unwrap_or(usual);
        axis.unit = (own * formula.unknowns.len() as f64).sqrt().recip();
        axis.most_step /= axis.unit;
    }
    let damping = training.options.number(&DAMPING).unwrap_or_default();
    let steps = losses(|raw, known| {
        let (value, jacobian) = formula.jacobian(raw, &known[1..])?;
        let (error, squares) = (
            value - value.terms.of(known[0]),
            jacobian.iter().zip(&axes).map(|(&slope, axis)| (slope * axis.unit).squared()),
        );
        let share = error / squares.fold(value.terms.number(damping), |sum, square| sum + square);
        Ok(Slopes {
            loss: error.squared(),
            gradients: jacobian.iter().map(|&slope| share * slope).collect(),
            curvature: (0..).zip(&axes).map(|(at, axis)| ([at, at], value.terms.number(axis.unit.powi(-2)))).collect(),
        })
    });
    let (raw, learned) = boost(
        training,
        &axes,
        &known,
        &steps,
        "lower learning_rate, or keep the parameters in the formula's domain with links",
    )?;
    let terms = Terms::on(&mut training.dataset.graph);
    Ok(Fitted::new(formula.values(&terms.all(&raw), &known[1..]).iter().map(|term| term.node).collect(), learned))
}
