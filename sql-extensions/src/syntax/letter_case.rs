//! DataFusion lower-cases unquoted names but not a file's columns, so `Age` would not be found.
//! When a name is missing and one column differs from it only in case, the name is respelled.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, SchemaError, Span};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, JoinConstraint, JoinOperator, ObjectName, ObjectNamePart, Select, SelectItem,
    VisitorMut,
};
use warpframe_models::names::Name;

use super::visit;

struct Respeller<'a> {
    missing: &'a str,
    columns: Vec<&'a str>,
    /// Where the name is, if the error says. Another use of it may rightly mean something else.
    place: Option<Span>,
    changed: bool,
}

/// Returns whether the statement changed, and so is worth planning again.
pub(crate) fn respell_missing_column(statement: &mut Statement, error: &DataFusionError) -> bool {
    let mut changed = false;
    for error in error.iter() {
        let DataFusionError::SchemaError(cause, _) = error.find_root() else {
            continue;
        };
        let SchemaError::FieldNotFound { field, valid_fields } = &**cause else {
            continue;
        };
        let mut columns: Vec<&str> = valid_fields.iter().map(|column| column.name()).collect();
        columns.sort_unstable();
        columns.dedup();
        let mut respeller = Respeller {
            missing: field.name(),
            columns,
            place: error.diagnostic().and_then(|diagnostic| diagnostic.span),
            changed: false,
        };
        changed |= visit(statement, &mut respeller).is_ok() && respeller.changed;
    }
    changed
}

impl Respeller<'_> {
    fn respell(&mut self, ident: &mut Ident) {
        let ends_there =
            |place: Span| Span::try_from_sqlparser_span(ident.span).is_some_and(|span| span.end == place.end);
        if ident.quote_style.is_none()
            && ident.value.eq_ignore_ascii_case(self.missing)
            && self.place.is_none_or(ends_there)
            && let [only] = Name::bare(&ident.value).matches(self.columns.iter().copied())[..]
            && self.columns[only] != self.missing
        {
            (ident.value, ident.quote_style) = (self.columns[only].to_owned(), Some('"'));
            self.changed = true;
        }
    }

    fn respell_last(&mut self, name: &mut ObjectName) {
        if let Some(ObjectNamePart::Identifier(ident)) = name.0.last_mut() {
            self.respell(ident);
        }
    }
}

impl VisitorMut for Respeller<'_> {
    type Break = DataFusionError;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        match expr {
            Expr::Identifier(ident) => self.respell(ident),
            Expr::CompoundIdentifier(parts) => parts.last_mut().into_iter().for_each(|ident| self.respell(ident)),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    /// Columns are also named outside expressions: in EXCEPT, EXCLUDE and USING.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        for item in &mut select.projection {
            let (SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options)) = item else {
                continue;
            };
            if let Some(except) = &mut options.opt_except {
                self.respell(&mut except.first_element);
                except.additional_elements.iter_mut().for_each(|ident| self.respell(ident));
            }
            match &mut options.opt_exclude {
                Some(ExcludeSelectItem::Single(name)) => self.respell_last(name),
                Some(ExcludeSelectItem::Multiple(names)) => names.iter_mut().for_each(|name| self.respell_last(name)),
                None => {}
            }
        }
        for join in select.from.iter_mut().flat_map(|from| &mut from.joins) {
            use JoinOperator::*;
            if let Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on) =
                &mut join.join_operator
                && let JoinConstraint::Using(names) = on
            {
                names.iter_mut().for_each(|name| self.respell_last(name));
            }
        }
        ControlFlow::Continue(())
    }
}
