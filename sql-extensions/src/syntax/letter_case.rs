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

/// Respells the names that `error` misses. Returns `None` if nothing changed. Otherwise it returns
/// the old spelling of each name that was changed on suspicion, because the error did not say which
/// use of it failed: another use may rightly mean an alias, or another table's column.
pub(crate) fn respell_missing_columns(statement: &mut Statement, error: &DataFusionError) -> Option<Vec<Ident>> {
    let (mut changed, mut suspected) = (false, Vec::new());
    for error in error.iter() {
        let DataFusionError::SchemaError(cause, _) = error.find_root() else { continue };
        let SchemaError::FieldNotFound { field, valid_fields } = &**cause else { continue };
        let mut columns: Vec<&str> = valid_fields.iter().map(|column| column.name()).collect();
        columns.sort_unstable();
        columns.dedup();
        let place = error.diagnostic().and_then(|diagnostic| diagnostic.span);
        for_each_column_name(statement, &mut |ident| {
            let ends_there =
                |place: Span| Span::try_from_sqlparser_span(ident.span).is_some_and(|span| span.end == place.end);
            if ident.quote_style.is_none()
                && ident.value.eq_ignore_ascii_case(field.name())
                && place.is_none_or(ends_there)
                && let [only] = Name::bare(&ident.value).matches(columns.iter().copied())[..]
                && columns[only] != field.name()
            {
                suspected.extend(place.is_none().then(|| ident.clone()));
                (ident.value, ident.quote_style, changed) = (columns[only].to_owned(), Some('"'), true);
            }
        });
    }
    changed.then_some(suspected)
}

/// The statement with one name as it was written.
pub(crate) fn with_old_spelling(mut statement: Statement, old: &Ident) -> Statement {
    for_each_column_name(&mut statement, &mut |ident| {
        if ident.span == old.span {
            *ident = old.clone();
        }
    });
    statement
}

fn for_each_column_name(statement: &mut Statement, work: &mut dyn FnMut(&mut Ident)) {
    // This visitor never breaks off.
    let _ = visit(statement, &mut ColumnNames(work));
}

struct ColumnNames<'a>(&'a mut dyn FnMut(&mut Ident));

impl ColumnNames<'_> {
    fn last_of(&mut self, name: &mut ObjectName) {
        if let Some(ObjectNamePart::Identifier(ident)) = name.0.last_mut() {
            self.0(ident);
        }
    }
}

impl VisitorMut for ColumnNames<'_> {
    type Break = DataFusionError;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        match expr {
            Expr::Identifier(ident) => self.0(ident),
            Expr::CompoundIdentifier(parts) => parts.last_mut().into_iter().for_each(&mut *self.0),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    /// Columns are also named outside expressions: in EXCEPT, EXCLUDE and USING.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        for item in &mut select.projection {
            let (SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options)) = item else { continue };
            if let Some(except) = &mut options.opt_except {
                self.0(&mut except.first_element);
                except.additional_elements.iter_mut().for_each(&mut *self.0);
            }
            match &mut options.opt_exclude {
                Some(ExcludeSelectItem::Single(name)) => self.last_of(name),
                Some(ExcludeSelectItem::Multiple(names)) => names.iter_mut().for_each(|name| self.last_of(name)),
                None => {}
            }
        }
        for join in select.from.iter_mut().flat_map(|from| &mut from.joins) {
            use JoinOperator::*;
            if let Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on) =
                &mut join.join_operator
                && let JoinConstraint::Using(names) = on
            {
                names.iter_mut().for_each(|name| self.last_of(name));
            }
        }
        ControlFlow::Continue(())
    }
}
