//! What tools ask before they send SQL: catalogs, tables, types and the server's abilities.

use std::sync::Arc;

use arrow_flight::sql::metadata::{
    SqlInfoData, SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoData, XdbcTypeInfoDataBuilder,
};
use arrow_flight::sql::{
    Command, Nullable, Searchable, SqlInfo, SqlSupportedCaseSensitivity, SqlSupportedTransaction, XdbcDataType,
};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::logical_expr::TableType;
use tonic::Status;

use super::outgoing::plain_schema;
use super::statements::Call;
use super::status::{internal, status};

const TABLE: &str = "TABLE";
const VIEW: &str = "VIEW";

fn abilities(is_read_only: bool) -> arrow_flight::error::Result<SqlInfoData> {
    use SqlInfo::*;
    let mut info = SqlInfoDataBuilder::new();
    info.append(FlightSqlServerName, "Warpframe");
    info.append(FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    info.append(FlightSqlServerArrowVersion, datafusion::arrow::ARROW_VERSION);
    info.append(FlightSqlServerReadOnly, is_read_only);
    info.append(FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlIdentifierQuoteChar, "\"");
    info.append(SqlSearchStringEscape, "\\");
    info.append(SqlIdentifierCase, SqlSupportedCaseSensitivity::SqlCaseSensitivityLowercase as i32);
    info.append(SqlKeywords, warpframe_sql::KEYWORDS);
    for able in [FlightSqlServerSql, FlightSqlServerCancel, SqlSupportsColumnAliasing, SqlAllTablesAreSelectable] {
        info.append(able, true);
    }
    for able in [FlightSqlServerBulkIngestion, SqlDdlCatalog, SqlDdlSchema, SqlDdlTable] {
        info.append(able, !is_read_only);
    }
    for unable in [FlightSqlServerSubstrait, FlightSqlServerIngestTransactionsSupported, SqlTransactionsSupported] {
        info.append(unable, false);
    }
    info.build()
}

fn types() -> arrow_flight::error::Result<XdbcTypeInfoData> {
    use XdbcDataType::*;
    let all = [
        ("BOOLEAN", XdbcBit, None),
        ("TINYINT", XdbcTinyint, None),
        ("SMALLINT", XdbcSmallint, None),
        ("INTEGER", XdbcInteger, None),
        ("BIGINT", XdbcBigint, None),
        ("REAL", XdbcReal, None),
        ("DOUBLE", XdbcDouble, None),
        ("DECIMAL", XdbcDecimal, None),
        ("VARCHAR", XdbcVarchar, Some("'")),
        ("BYTEA", XdbcVarbinary, Some("X'")),
        ("DATE", XdbcDate, Some("DATE '")),
        ("TIME", XdbcTime, Some("TIME '")),
        ("TIMESTAMP", XdbcTimestamp, Some("TIMESTAMP '")),
        ("INTERVAL", XdbcInterval, Some("INTERVAL '")),
    ];
    let mut types = XdbcTypeInfoDataBuilder::new();
    for (name, data_type, prefix) in all {
        types.append(XdbcTypeInfo {
            type_name: name.into(),
            data_type,
            sql_data_type: data_type,
            literal_prefix: prefix.map(str::to_owned),
            literal_suffix: prefix.map(|_| "'".into()),
            create_params: (data_type == XdbcDecimal).then(|| vec!["precision".into(), "scale".into()]),
            nullable: Nullable::NullabilityNullable,
            case_sensitive: data_type == XdbcVarchar,
            searchable: if data_type == XdbcVarchar { Searchable::Full } else { Searchable::Basic },
            ..XdbcTypeInfo::default()
        });
    }
    types.build()
}

/// No keys are enforced, so none are listed. A name that ends with `?` may be NULL.
fn no_keys(columns: &str) -> RecordBatch {
    let field = |name: &str| {
        let data_type = match name {
            "key_sequence" => DataType::Int32,
            "update_rule" | "delete_rule" => DataType::UInt8,
            _ => DataType::Utf8,
        };
        Field::new(name.trim_end_matches('?'), data_type, name.ends_with('?'))
    };
    RecordBatch::new_empty(Arc::new(Schema::new(Vec::from_iter(columns.split(' ').map(field)))))
}

impl Call {
    pub async fn metadata(&self, question: Command) -> Result<RecordBatch, Status> {
        let (context, mut schemas) = (self.client.session.context(), Vec::new());
        for (name, catalog) in
            context.catalog_names().into_iter().filter_map(|name| Some((name.clone(), context.catalog(&name)?)))
        {
            let found = |schema: String| Some((name.clone(), schema.clone(), catalog.schema(&schema)?));
            schemas.extend(catalog.schema_names().into_iter().filter_map(found));
        }
        let answer = match question {
            Command::CommandGetCatalogs(question) => {
                let mut answer = question.into_builder();
                context.catalog_names().into_iter().for_each(|name| answer.append(name));
                answer.build()
            }
            Command::CommandGetDbSchemas(question) => {
                let mut answer = question.into_builder();
                schemas.iter().for_each(|(catalog, name, _)| answer.append(catalog, name));
                answer.build()
            }
            Command::CommandGetTables(question) => {
                let mut answer = question.into_builder();
                for (catalog, schema, tables) in &schemas {
                    for name in tables.table_names() {
                        if let Some(table) = tables.table(&name).await.map_err(status)? {
                            let kind = if table.table_type() == TableType::View { VIEW } else { TABLE };
                            answer
                                .append(catalog, schema, name, kind, &plain_schema(&table.schema()))
                                .map_err(internal)?;
                        }
                    }
                }
                answer.build()
            }
            Command::CommandGetTableTypes(question) => {
                let mut answer = question.into_builder();
                [TABLE, VIEW].into_iter().for_each(|kind| answer.append(kind));
                answer.build()
            }
            Command::CommandGetSqlInfo(question) => {
                abilities(self.clients.is_read_only).and_then(|all| question.into_builder(&all).build())
            }
            Command::CommandGetXdbcTypeInfo(question) => types().and_then(|all| question.into_builder(&all).build()),
            Command::CommandGetPrimaryKeys(_) => {
                Ok(no_keys("catalog_name? db_schema_name? table_name column_name key_name? key_sequence"))
            }
            _ => Ok(no_keys(
                "pk_catalog_name? pk_db_schema_name? pk_table_name pk_column_name fk_catalog_name? fk_db_schema_name? \
                 fk_table_name fk_column_name key_sequence fk_key_name? pk_key_name? update_rule delete_rule",
            )),
        };
        answer.map_err(internal)
    }
}
