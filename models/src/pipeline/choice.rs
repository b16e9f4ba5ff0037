//! Decides which columns are features of which step.

use std::collections::HashSet;

use super::validation::{GROUPS, TIME};
use super::{Column, PipelineBuilder};
use crate::columns::{Kind, SPLIT_COLUMN, is_key};
use crate::features::Source;
use crate::names::Name;
use crate::options::{COLUMNS, EXCLUDE, Options};
use crate::registry::{Call, Inputs, Takes, Task};
use crate::{Result, refuse};

#[derive(Clone, Debug, Default)]
pub enum Selection {
    #[default]
    All,
    Features(Vec<Name>),
    Exclude(Vec<Name>),
}

impl Selection {
    pub fn names(&self) -> &[Name] {
        match self {
            Selection::All => &[],
            Selection::Features(names) | Selection::Exclude(names) => names,
        }
    }
}

/// What a TRAIN statement says about its columns.
#[derive(Clone, Debug, Default)]
pub struct Roles {
    pub target: Option<Name>,
    pub weight: Option<Name>,
    pub selection: Selection,
    /// With [`super::VALIDATE_OPTIONS`].
    pub validation: Option<Options>,
    /// More columns that the step must leave alone.
    pub reserved: Vec<Name>,
    /// For a transformer within TRAIN: the statement's target, and whether it has classes.
    pub outer_target: Option<(Name, bool)>,
}

impl Roles {
    fn taken(&self) -> Vec<Name> {
        let of_folds =
            self.validation.iter().flat_map(|options| [GROUPS, TIME].map(|option| options.text(&option))).flatten();
        self.target.iter().chain(&self.weight).chain(&self.reserved).cloned().chain(of_folds.map(Name::bare)).collect()
    }

    /// What they mean for the transformers before `call`.
    pub fn for_inner_steps(&self, call: &Call) -> Roles {
        Roles {
            reserved: [
                self.taken(),
                call.named_columns(),
                call.event().into_iter().collect(),
                call.formula_columns.clone(),
            ]
            .concat(),
            selection: self.selection.clone(),
            outer_target: self.target.clone().map(|name| (name, call.algorithm.task.is_classifier())),
            ..Roles::default()
        }
    }
}

/// The kinds of column that a step takes by default, and those that it takes when they are named.
fn kinds_taken(call: &Call) -> Result<(&'static [Kind], &'static [Kind])> {
    use Kind::*;
    let takes = match call.algorithm.task {
        Task::Columnwise(how) => {
            let each = Vec::from_iter(call.options.extremes()?.iter().map(how.takes));
            if each.iter().all(|takes| *takes == each[0]) { each[0] } else { Takes::Numbers }
        }
        Task::Projection(_) if call.algorithm.inputs == Inputs::OrSparse => {
            return Ok((&[Number, Vector, Sparse], &[Boolean, Time]));
        }
        Task::Projection(_) => return Ok((&[Number, Vector], &[Boolean, Time, Sparse])),
        _ => return Ok((&[Number, Boolean, Time, Text, Vector, Sparse, Other], &[])),
    };
    Ok(match takes {
        Takes::Numbers => (&[Number, Vector], &[Boolean, Time]),
        Takes::NumbersAndStrings => (&[Number, Vector, Text], &[Boolean, Time]),
        Takes::Categories => (&[Text], &[Number, Boolean, Time]),
        Takes::Strings => (&[Text], &[]),
    })
}

impl PipelineBuilder {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    fn find(&self, names: &[Name]) -> Result<Vec<usize>> {
        names.iter().map(|name| name.find("column", self.names())).collect()
    }

    pub(super) fn matches<'a>(&self, names: impl IntoIterator<Item = &'a Name>) -> HashSet<usize> {
        names.into_iter().flat_map(|name| name.matches(self.names())).collect()
    }

    /// Applies FEATURES or EXCLUDE to the present columns.
    pub fn select(&mut self, selection: &Selection) -> Result<()> {
        let named: HashSet<usize> = self.find(selection.names())?.into_iter().collect();
        let only_named = matches!(selection, Selection::Features(_));
        if only_named {
            self.refuse_split(&named)?;
        }
        for (position, column) in self.columns.iter_mut().enumerate() {
            column.excluded = named.contains(&position) != only_named;
        }
        Ok(())
    }

    pub(super) fn kind(&self, position: usize) -> Kind {
        Kind::of(self.graph.data_type(self.columns[position].node))
    }

    pub(super) fn is_split(&self, position: usize) -> bool {
        self.columns[position].name == SPLIT_COLUMN && self.kind(position) == Kind::Text
    }

    fn refuse_split(&self, named: &HashSet<usize>) -> Result<()> {
        if named.iter().any(|&position| self.is_split(position)) {
            refuse!("a string column named \"{SPLIT_COLUMN}\" is never a feature; rename it to use it");
        }
        Ok(())
    }

    /// The positions of the columns that `call` learns from, and of the keys that it leaves out.
    pub(super) fn choose(
        &self,
        call: &Call,
        roles: &Roles,
        own_target: Option<&Name>,
    ) -> Result<(Vec<usize>, Vec<usize>)> {
        let excluded = self.find(&call.options.columns(&EXCLUDE).unwrap_or_default())?;
        if let Some(names) = call.options.columns(&COLUMNS) {
            let (mut named, mut seen) = (self.find(&names)?, HashSet::new());
            named.retain(|position| !excluded.contains(position) && seen.insert(*position));
            return self.refuse_split(&seen).map(|()| (named, Vec::new()));
        }
        let (mut taken, usual) =
            (self.matches(roles.taken().iter().chain(own_target).chain(&call.event())), kinds_taken(call)?.0);
        taken.extend(self.matches(&call.judged_columns()?));
        let mut wanted = self.matches(&call.named_columns());
        if let Selection::Features(names) = &roles.selection {
            wanted.extend(self.matches(names));
        }
        taken.extend(self.matches(&call.formula_columns).difference(&wanted));
        let eligible = (0..self.columns.len()).filter(|&position| {
            !(self.columns[position].excluded || taken.contains(&position) || excluded.contains(&position))
                && usual.contains(&self.kind(position))
                && !self.is_split(position)
        });
        Ok(eligible.partition(|position| wanted.contains(position) || !is_key(&self.columns[*position].name)))
    }

    pub(super) fn sources(&self, call: &Call, positions: &[usize]) -> Result<Vec<Source>> {
        let (algorithm, categorical, (usual, if_named)) =
            (call.algorithm, self.find(&call.named_columns())?, kinds_taken(call)?);
        if positions.is_empty() {
            let wanted = match usual {
                [Kind::Text] => "string column",
                _ if !usual.contains(&Kind::Text) => "numeric column",
                _ => "column",
            };
            refuse!(
                "{} has no {wanted} to learn from; keys (id, *_id, *Id), the target and the weight are left out",
                algorithm.name()
            );
        }
        let source = |&position: &usize| {
            let (Column { name, node, .. }, kind) = (&self.columns[position], self.kind(position));
            let categorical = kind == Kind::Text || categorical.contains(&position) || algorithm.inputs == Inputs::Raw;
            let is_taken = kind != Kind::Other && (usual.contains(&kind) || if_named.contains(&kind));
            if !is_taken || (categorical && matches!(kind, Kind::Vector | Kind::Sparse)) {
                refuse!(
                    "{} cannot use column \"{name}\" of type {}; cast it or leave it out",
                    algorithm.name(),
                    self.graph.data_type(*node)
                );
            }
            Ok(Source { name: name.clone(), node: *node, categorical })
        };
        positions.iter().map(source).collect()
    }

    pub(super) fn role(&self, role: &str, name: Option<&Name>, kinds: &[Kind]) -> Result<Option<Source>> {
        let Some(name) = name else { return Ok(None) };
        let position = name.find(&format!("{role} column"), self.names())?;
        let Column { name, node, .. } = &self.columns[position];
        if !kinds.contains(&self.kind(position)) {
            refuse!("column \"{name}\" of type {} cannot be the {role} here", self.graph.data_type(*node));
        }
        Ok(Some(Source { name: name.clone(), node: *node, categorical: false }))
    }
}
