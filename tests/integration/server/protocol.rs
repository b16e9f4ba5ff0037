//! What Flight SQL promises a client.

use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::sql::{
    CommandGetDbSchemas, CommandGetPrimaryKeys, CommandGetTables, CommandGetXdbcTypeInfo, CommandStatementIngest,
    CommandStatementQuery, ProstMessageExt, SqlInfo,
};
use arrow_flight::{FlightClient, FlightData, FlightDescriptor};
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::Code;
use warpframe::arrow::array::{Int64Array, RecordBatch};
use warpframe::arrow::datatypes::DataType;

use super::{LINE, Served, channel, status_of};
use crate::support::{array, batch, mutated, random, texts};

pub(super) fn numbers(values: impl IntoIterator<Item = i64>) -> RecordBatch {
    batch([("x", array(Int64Array::from_iter_values(values)))])
}

pub(super) fn into_table(name: &str) -> CommandStatementIngest {
    CommandStatementIngest { table: name.into(), ..Default::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_runs_once_however_it_is_called() {
    let served = Served::new().await;
    let mut client = served.client().await;
    let mut prepared = client.0.prepare(LINE.into(), None).await.unwrap();
    assert_eq!(prepared.dataset_schema().unwrap().field(1).name(), "version");
    assert!(client.run("SHOW MODELS").await.is_empty());
    let _never_fetched = prepared.execute().await.unwrap();
    let info = client.info(LINE).await.unwrap();
    assert_eq!(texts(&client.fetch(&info).await.unwrap()[0])[0][1], "2");
    assert_eq!(client.fetch(&info).await.unwrap_err().code(), Code::NotFound);
    client.0.execute_update(LINE.into(), None).await.unwrap();
    assert_eq!(client.run("DESCRIBE MODEL line").await[3], "3");

    client.run("CREATE TABLE t (x BIGINT)").await;
    let mut insert = client.0.prepare("INSERT INTO t VALUES (?)".into(), None).await.unwrap();
    assert!(insert.dataset_schema().unwrap().fields().is_empty());
    insert.set_parameters(numbers([1, 2, 4])).unwrap();
    assert_eq!(insert.execute_update().await.unwrap(), 3);
    client.info("INSERT INTO t VALUES (8)").await.unwrap();
    assert_eq!(client.run("SELECT sum(x) FROM t").await, ["15"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prepared_prediction_follows_the_model() {
    let served = Served::new().await;
    let mut client = served.client().await;
    client.run(LINE).await;
    let sql = "SELECT round(prediction) AS p FROM PREDICT(line, (SELECT ? AS x))";
    let mut prepared = client.0.prepare(sql.into(), None).await.unwrap();
    assert_eq!(*prepared.parameter_schema().unwrap().field(0).data_type(), DataType::Int64);
    assert!(status_of(prepared.execute().await.unwrap_err()).message().contains("1 parameters, and 0 values"));
    prepared.set_parameters(numbers([10, 20])).unwrap();
    assert_eq!(client.read(prepared.execute().await.unwrap()).await, ["21.0", "41.0"]);
    served.client().await.run(&LINE.replace("2 *", "3 *")).await;
    assert_eq!(client.read(prepared.execute().await.unwrap()).await, ["31.0", "61.0"]);

    let command = CommandStatementQuery { query: sql.into(), transaction_id: None }.as_any().encode_to_vec();
    let requests = FlightDataEncoderBuilder::new().with_flight_descriptor(Some(FlightDescriptor::new_cmd(command)));
    let requests = requests.build(stream::iter([numbers([1]), numbers([2, 3])]).map(Ok));
    let answers = FlightClient::new(channel(served.address).await).do_exchange(requests).await.unwrap();
    let answers: Vec<_> = answers.map_ok(|answer| texts(&answer).concat()).try_collect().await.unwrap();
    assert_eq!(answers, [vec!["4.0"], vec!["7.0", "10.0"]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn results_are_in_plain_types_and_small_messages() {
    let mut client = Served::new().await.client().await;
    let view = "arrow_cast('a', 'Utf8View')";
    let sql = format!(
        "SELECT {view}, [{view}], {{f: {view}}}, map(['k'], [{view}]), arrow_cast('a', 'Dictionary(Int8, Utf8)') AS d"
    );
    let info = client.info(&sql).await.unwrap();
    let (found, promised) = (client.fetch(&info).await.unwrap().remove(0), info.try_decode_schema().unwrap());
    assert_eq!(*found.schema(), promised);
    assert!(
        promised
            .fields()
            .iter()
            .all(|field| !["View", "Dictionary"].iter().any(|word| field.data_type().to_string().contains(word)))
    );
    assert_eq!(texts(&found)[0], ["a", "[a]", "{f: a}", "{k: a}", "a"]);
    // The client takes 4 MiB at a time.
    let long = client.attempt("SELECT repeat('x', (value % 2 * 5000)::INT) FROM range(10000)").await.unwrap();
    assert_eq!(long.iter().map(RecordBatch::num_rows).sum::<usize>(), 10_000);
    assert_eq!(
        client.refused("SELECT 1 / (20000 - value) FROM range(30000)", Code::InvalidArgument).await,
        "Divide by zero error"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn settings_are_a_connections_own_and_tables_are_shared() {
    let served = Served::new().await;
    let (mut first, mut second) = (served.client().await, served.client().await);
    first.run("SET datafusion.sql_parser.default_null_ordering = 'nulls_first'").await;
    second.0.execute_ingest(into_table("t"), stream::iter([Ok(numbers([1]))])).await.unwrap();
    first.run("INSERT INTO t VALUES (NULL)").await;
    assert_eq!(first.run("FROM t ORDER BY x").await, ["NULL", "1"]);
    assert_eq!(second.run("FROM t ORDER BY x").await, ["1", "NULL"]);
    assert_eq!(served.engine.names().await.unwrap().tables.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_is_never_missing_while_it_is_replaced() {
    let served = Served::new().await;
    let (mut writer, mut reader) = (served.client().await, served.client().await);
    let replace = "CREATE OR REPLACE TABLE t AS SELECT 1";
    writer.run(replace).await;
    let writing = tokio::spawn(async move {
        for _ in 0..100 {
            writer.run(replace).await;
        }
    });
    while !writing.is_finished() {
        assert_eq!(reader.run("FROM t").await, ["1"]);
    }
    writing.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn metadata() {
    let served = Served::new().await;
    let mut client = served.client().await;
    client.run("CREATE TABLE t (x INT); CREATE VIEW v AS FROM t").await;
    let mut ask = client.0.clone();
    assert_eq!(client.read(ask.get_catalogs().await.unwrap()).await, ["datafusion"]);
    assert_eq!(
        client.read(ask.get_db_schemas(CommandGetDbSchemas::default()).await.unwrap()).await,
        ["datafusion", "public"]
    );
    let views = CommandGetTables { table_types: vec!["VIEW".into()], ..Default::default() };
    assert_eq!(client.read(ask.get_tables(views).await.unwrap()).await, ["datafusion", "public", "v", "VIEW"]);
    let name = client.read(ask.get_sql_info(vec![SqlInfo::FlightSqlServerName]).await.unwrap()).await;
    assert!(name[1].contains("Warpframe"));
    let doubles = CommandGetXdbcTypeInfo { data_type: Some(8) };
    assert_eq!(client.read(ask.get_xdbc_type_info(doubles).await.unwrap()).await[0], "DOUBLE");
    assert!(client.read(ask.get_primary_keys(CommandGetPrimaryKeys::default()).await.unwrap()).await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_uploads_do_no_harm() {
    let served = Served::new().await;
    let (mut client, random) = (FlightClient::new(channel(served.address).await), &mut random(6));
    let mut refusals = 0;
    for round in 0..200 {
        let command = FlightDescriptor::new_cmd(into_table(&format!("t{round}")).as_any().encode_to_vec());
        let encoder = FlightDataEncoderBuilder::new().with_flight_descriptor(Some(command));
        let mut messages: Vec<FlightData> =
            encoder.build(stream::iter([Ok(numbers(0..99))])).try_collect().await.unwrap();
        messages[round % 2].data_header = mutated(&messages[round % 2].data_header, random).into();
        if let Err(error) = client.do_put(stream::iter(messages).map(Ok)).await {
            let status = status_of(error);
            assert_eq!(status.code(), Code::InvalidArgument, "{status}");
            refusals += 1;
        }
    }
    assert!(refusals > 50);
    assert_eq!(served.engine.names().await.unwrap().tables.len(), 200 - refusals);
}
