//! What a client may not do.

use std::os::unix::fs::symlink;

use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::stream;
use tonic::Code::{self, PermissionDenied};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use warpframe::server::{Options, Server};
use warpframe::{DeviceChoice, Engine};

use super::protocol::{into_table, numbers};
use super::{Client, LINE, Served, channel, status_of};

fn doors(path: &str) -> Vec<String> {
    let reading = [
        "FROM 'P.csv'",
        "FROM 'P.parquet'",
        "FROM 'P*.csv'",
        "FROM READ_CSV('P.csv')",
        "TRAIN standardize FROM 'P.parquet'",
        "FROM PREDICT(line, 'P.parquet')",
        "CREATE OR REPLACE VIEW v AS FROM 'P.csv'",
        "CREATE OR REPLACE EXTERNAL TABLE e STORED AS CSV LOCATION 'P.csv'",
        "CREATE OR REPLACE EXTERNAL TABLE e (x BIGINT) STORED AS PARQUET LOCATION 'P.parquet'",
        "IMPORT MODEL other FROM 'P.wfm'",
    ];
    let writing = [
        "COPY (SELECT 1 AS x) TO 'P.csv'",
        "EXPLAIN ANALYZE COPY (SELECT 1 AS x) TO 'P.parquet'",
        "EXPORT MODEL line TO 'P.wfm'",
    ];
    writing.iter().chain(&reading).map(|sql| sql.replace("'P", &format!("'{path}"))).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_touches_only_the_root() {
    let served = Served::new().await;
    let (mut client, folder) = (served.client().await, served.folder.path());
    let (outside, root) = (folder.join("root-2"), folder.join("root"));
    client.run(LINE).await;
    for path in ["a", "in/../b", "in/c", &format!("{}/d", root.display()), &format!("file://{}/e", root.display())] {
        std::fs::create_dir_all(root.join("in")).unwrap();
        for sql in doors(path) {
            client.run(&sql).await;
        }
    }
    for sql in &doors(&format!("{}/a", outside.display()))[..3] {
        served.engine.sql(sql).await.unwrap().batches().await.unwrap();
    }
    std::fs::create_dir(root.join("links")).unwrap();
    symlink(&outside, root.join("out")).unwrap();
    symlink(root.join("in"), root.join("near")).unwrap();
    for extension in ["csv", "parquet", "wfm"] {
        symlink(outside.join(format!("a.{extension}")), root.join(format!("links/a.{extension}"))).unwrap();
        symlink(outside.join(format!("new.{extension}")), root.join(format!("links/new.{extension}"))).unwrap();
    }
    assert_eq!(client.run("FROM 'near/c.csv'").await, ["1"]);

    let absolute = outside.display();
    let urls =
        [format!("{absolute}/a"), format!("file://{absolute}/a"), format!("file://{}/%2e%2e/root-2/a", root.display())];
    let paths = [
        "../root-2/a",
        "in/../../root-2/a",
        "out/a",
        "out/../root-2/a",
        "out/new",
        "models/line/a",
        "memory://other/a",
    ];
    for path in paths.into_iter().chain(urls.iter().map(String::as_str)).chain(["links/a"]) {
        for sql in doors(path) {
            client.refused(&sql, PermissionDenied).await;
        }
    }
    for sql in [
        "COPY (SELECT 1) TO 'links/new.csv'",
        "EXPORT MODEL line TO 'models/line/1.wfm'",
        "FROM 'links/'",
        "FROM 'o*/a.csv'",
        "CREATE EXTERNAL TABLE f STORED AS PARQUET LOCATION 'links/'",
        "CREATE UNBOUNDED EXTERNAL TABLE f (x INT) STORED AS CSV LOCATION 'a.csv'",
    ] {
        client.refused(sql, PermissionDenied).await;
    }
    let (there, not_there) = ("FROM '../root-2/a.csv'", "FROM '../root-2/z.csv'");
    assert_eq!(
        client.refused(there, PermissionDenied).await.replace("a.csv", "z.csv"),
        client.refused(not_there, PermissionDenied).await
    );
    assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_touches_only_the_urls_that_are_allowed() {
    let files = tempfile::tempdir().unwrap();
    let web = crate::remote::serve(files.path().into());
    let allowed_urls = vec!["memory://bucket/open".into(), format!("{web}/signed"), format!("{web}/plain")];
    let served = Served::with(Engine::builder(), Options { allowed_urls, ..Options::default() }).await;
    let mut client = served.client().await;
    client.run(LINE).await;
    for sql in doors("memory://bucket/open/a") {
        client.run(&sql).await;
    }
    for path in ["memory://bucket/a", "memory://bucket/opener/a", "memory://bucket/open/../a", "memory://other/open/a"]
    {
        for sql in doors(path) {
            client.refused(&sql, PermissionDenied).await;
        }
    }
    let copy = format!("COPY (SELECT 1) TO '{}/a.parquet'", files.path().display());
    served.engine.sql(&copy).await.unwrap().batches().await.unwrap();
    assert_eq!(client.run(&format!("FROM '{web}/signed/a.parquet?key=secret'")).await, ["1"]);
    assert_eq!(client.run(&format!("FROM '{web}/plain/a.parquet'")).await, ["1"]);
    assert!(!client.refused(&format!("FROM '{web}/a.parquet?key=secret'"), PermissionDenied).await.contains("secret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_only_server_changes_nothing() {
    let served = Served::with(Engine::builder(), Options { read_only: true, ..Options::default() }).await;
    let first = format!("{LINE}; CREATE TABLE t AS SELECT 1 AS x; CACHE TABLE c AS FROM t");
    served.engine.sql(&first).await.unwrap().batches().await.unwrap();
    let mut client = served.client().await;
    for sql in [
        LINE,
        &format!("EXPLAIN ANALYZE {LINE}"),
        &format!("PREPARE p AS {LINE}"),
        "DROP MODEL line",
        "EXPORT MODEL line TO 'm.wfm'",
        "IMPORT MODEL m FROM 'm.wfm'",
        "INSERT INTO t VALUES (2)",
        "PREPARE p AS INSERT INTO t VALUES (2)",
        "EXPLAIN DELETE FROM t",
        "UPDATE t SET x = 2",
        "DROP TABLE t",
        "SELECT 1; SELECT x INTO u FROM t",
        "CREATE VIEW v AS FROM t",
        "CREATE SCHEMA s",
        "CACHE TABLE t",
        "UNCACHE TABLE c",
        "COPY t TO 't.csv'",
    ] {
        assert_eq!(client.refused(sql, PermissionDenied).await, "the server is read-only");
    }
    let upload = client.0.execute_ingest(into_table("u"), stream::iter([Ok(numbers([1]))])).await;
    assert_eq!(status_of(upload.unwrap_err()).code(), PermissionDenied);
    let reading =
        "SET warpframe.device = 'cpu'; PREPARE q AS SELECT round(prediction) FROM PREDICT(line, t); EXECUTE q";
    assert_eq!(client.run(reading).await, ["3.0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_cannot_raise_the_limits() {
    let builder = Engine::builder().device(DeviceChoice::Cpu).memory_limit(1 << 20).device_memory_limit(1 << 30);
    let mut client = Served::with(builder, Options::default()).await.client().await;
    for sql in [
        "SET warpframe.memory_limit = '1TB'",
        "SET WARPFRAME.DEVICE_MEMORY_LIMIT = '2GB'",
        "SET warpframe.device = 'auto'",
        "SET datafusion.runtime.memory_limit = '100G'",
        "RESET datafusion.runtime.memory_limit",
        "SET datafusion.runtime.temp_directory = '..'",
        "SET datafusion.execution.target_partitions = 100000",
        "SET datafusion.execution.batch_size = 1000000000",
        "SET datafusion.sql_parser.recursion_limit = 1000000",
    ] {
        client.refused(sql, PermissionDenied).await;
    }
    client.run("SET warpframe.device_memory_limit = '1MB'; SET datafusion.execution.batch_size = 100").await;
    assert_eq!(
        client.run("RESET warpframe.device_memory_limit; SHOW warpframe.device_memory_limit").await[1],
        "1073741824"
    );
    for sql in ["TRAIN robust_scaler FROM range(1000000)", "CACHE TABLE kept AS FROM range(1000000)"] {
        client.refused(sql, Code::ResourceExhausted).await;
    }
    let upload = client.0.execute_ingest(into_table("t"), stream::iter([Ok(numbers(0..1 << 18))])).await;
    assert_eq!(status_of(upload.unwrap_err()).code(), Code::ResourceExhausted);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_needs_the_token() {
    let served = Served::with(Engine::builder(), Options { token: Some("right".into()), ..Options::default() }).await;
    let mut client = served.client().await;
    client.0.handshake("anyone", "right").await.unwrap();
    let info = client.info("SELECT 1").await.unwrap();
    for token in ["righ", "right2", ""] {
        client.0.set_token(token.into());
        client.refused("SELECT 1", Code::Unauthenticated).await;
        assert_eq!(client.fetch(&info).await.unwrap_err().code(), Code::Unauthenticated);
    }
    client.0.clear_token();
    assert_eq!(status_of(client.0.get_catalogs().await.unwrap_err()).code(), Code::Unauthenticated);
    assert!(client.0.handshake("right", "wrong").await.is_err());
    let health = HealthClient::new(channel(served.address).await).check(HealthCheckRequest::default()).await;
    assert_eq!(health.unwrap().get_ref().status(), tonic_health::ServingStatus::Serving.into());

    let open = Server::bind(
        &served.engine,
        Options { listen: "0.0.0.0:0".into(), token: Some(" ".into()), ..Options::default() },
    );
    assert!(open.await.err().unwrap().to_string().contains("needs a token"));
}

#[tokio::test(flavor = "multi_thread")]
async fn tls() {
    let (made, root) =
        (rcgen::generate_simple_self_signed(["localhost".into()]).unwrap(), tempfile::tempdir().unwrap());
    let (chain, key) = (root.path().join("chain.pem"), root.path().join("key.pem"));
    std::fs::write(&chain, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let engine = Engine::new().unwrap();
    let options =
        |tls| Options { listen: "127.0.0.1:0".into(), root: root.path().into(), tls: Some(tls), ..Options::default() };
    let swapped = Server::bind(&engine, options((key.clone(), chain.clone()))).await;
    assert!(swapped.err().unwrap().to_string().contains("for TLS"));
    let server = Server::bind(&engine, options((chain, key))).await.unwrap();
    let address = server.address().unwrap();
    tokio::spawn(server.run(std::future::pending()));

    let trust = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(made.cert.pem())).domain_name("localhost");
    let endpoint = Endpoint::from_shared(format!("https://{address}")).unwrap().tls_config(trust).unwrap();
    let mut client = Client(FlightSqlServiceClient::new(endpoint.connect().await.unwrap()));
    assert_eq!(client.run("SELECT 1").await, ["1"]);
    client.refused("FROM READ_CSV('key.pem')", PermissionDenied).await;
    assert!(Client(FlightSqlServiceClient::new(channel(address).await)).attempt("SELECT 1").await.is_err());
}
