//! Files and models behind HTTP and S3, on servers that these tests start on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::command::{outcome, stdout, warpframe};
use crate::support::Db;

/// Enough for a CSV file to be fetched in several ranges.
const ROWS: &str = "SELECT value AS n, value % 2 AS y, repeat('x', 100) AS filler FROM range(100000)";

/// Serves a folder. Under /plain/ it ignores ranges, and under /signed/ it wants a query.
pub fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |mut client: TcpStream| {
        let lines: Vec<String> =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let target = lines.first()?.strip_prefix("GET ")?.split(' ').next()?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let range = lines
            .iter()
            .find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'))
            .filter(|_| !path.starts_with("/plain/"));
        let (status, body) = match (std::fs::read(folder.join(path.rsplit('/').next()?)), range) {
            _ if path.starts_with("/signed/") && query != "key=secret" => ("403 Forbidden".into(), Vec::new()),
            (Err(_), _) => ("404 Not Found".into(), Vec::new()),
            (Ok(whole), None) => ("200 OK".into(), whole),
            (Ok(whole), Some((first, last))) => {
                let (first, last) = (first.parse().ok()?, last.parse::<usize>().ok()?.min(whole.len() - 1));
                (
                    format!("206 Partial\r\nContent-Range: bytes {first}-{last}/{}", whole.len()),
                    whole[first..=last].to_vec(),
                )
            }
        };
        write!(client, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len()).ok()?;
        client.write_all(&body).ok()
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| {
            drop(std::thread::spawn({
                let answer = answer.clone();
                move || answer(client)
            }))
        })
    });
    address
}

#[test]
fn http() {
    let (db, folder) = (Db::cpu(), tempfile::tempdir().unwrap());
    let (root, server) = (folder.path().display(), serve(folder.path().into()));
    for name in ["t.csv", "t.csv.gz", "t.parquet", "t.jsonl"] {
        db.run(&format!("COPY ({ROWS}) TO '{root}/{name}'"));
    }
    for path in [
        "t.csv",
        "plain/t.csv",
        "t.csv.gz",
        "t.parquet",
        "plain/t.parquet",
        "t.jsonl",
        "signed/t.csv?key=secret",
        "signed/t.parquet?key=secret",
    ] {
        assert_eq!(db.numbers(&format!("SELECT sum(n) FROM '{server}/{path}'")), [4_999_950_000.0], "{path}");
    }
    db.run(&format!(
        "TRAIN standardize INTO m FROM '{server}/signed/t.parquet?key=secret'; EXPORT MODEL m TO '{root}/m.wfm'"
    ));
    let described = db.texts(&format!("IMPORT MODEL copy FROM '{server}/m.wfm'; DESCRIBE MODEL copy")).concat();
    assert!(described.contains("/signed/t.parquet'") && !described.contains("secret"), "{described}");
    assert_eq!(
        db.error(&format!("FROM '{server}/none.csv'")),
        format!("cannot read '{server}/none.csv': there is no such file")
    );
    assert!(db.error(&format!("FROM '{server}/signed/t.csv?key=wrong'")).contains("403"));
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
#[ignore = "needs SeaweedFS's weed in WARPFRAME_TEST_WEED"]
fn s3() {
    let folder = tempfile::tempdir().unwrap();
    let identity = r#"{"identities": [{"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#;
    std::fs::write(folder.path().join("s3.json"), identity).unwrap();
    let free = [(); 8]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port());
    let services = ["s3", "master", "volume", "filer"].into_iter().zip(free.chunks(2));
    let mut weed = Command::new(std::env::var("WARPFRAME_TEST_WEED").expect("WARPFRAME_TEST_WEED"));
    weed.args([
        "server",
        "-s3",
        "-s3.config=s3.json",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=64",
    ]);
    weed.args(
        services.flat_map(|(name, ports)| {
            [format!("-{name}.port={}", ports[0]), format!("-{name}.port.grpc={}", ports[1])]
        }),
    );
    weed.args(["-master.telemetry=false", "-s3.port.iceberg=0"]);
    let _server = Server(weed.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());

    let command = |sql: &str| {
        let mut command = warpframe(&["--models", "s3://bucket/models", "--format", "csv", "-c", sql]);
        command.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", free[0]));
        command.envs([("AWS_ACCESS_KEY_ID", "key"), ("AWS_SECRET_ACCESS_KEY", "secret"), ("AWS_REGION", "us-east-1")]);
        command
    };
    let started = Instant::now();
    while let (Some(1), _, error) = outcome(&mut command(&format!("COPY ({ROWS}) TO 's3://bucket/t.csv'"))) {
        assert!(started.elapsed() < Duration::from_secs(90), "{error}");
    }
    let last_line = |sql: &str| stdout(&mut command(sql)).lines().last().unwrap().to_owned();
    last_line("COPY 's3://bucket/t.csv' TO 's3://bucket/hive/' PARTITIONED BY (y)");
    for (path, sum) in [
        ("t.csv", "4999950000"),
        ("hive", "4999950000"),
        ("hive/y=1/", "2500000000"),
        ("h?ve/*=0/*.parquet", "2499950000"),
    ] {
        assert_eq!(last_line(&format!("SELECT sum(n) FROM 's3://bucket/{path}'")), sum, "{path}");
    }

    let train = ["TRAIN standardize INTO \"A/b\" AS SELECT 1 AS x"; 6].join(";");
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| last_line(&train)))));
    assert_eq!(stdout(&mut command("SHOW MODELS")).lines().filter(|line| line.starts_with("A/b,")).count(), 18);
    assert!(last_line(&format!("DROP MODEL \"A/b\"; {train}")).starts_with("A/b,24,"));
    let moved = "EXPORT MODEL \"A/b\" TO 's3://bucket/m.wfm'; IMPORT MODEL m FROM 's3://bucket/m.wfm'";
    assert_eq!(last_line(&format!("{moved}; FROM TRANSFORM(m, (SELECT 3 AS x))")), "2.0");
    let (status, _, error) = outcome(command("FROM 's3://bucket/t.csv'").env("AWS_SECRET_ACCESS_KEY", "not-this"));
    assert!(status == Some(1) && error.contains("403") && !error.contains("not-this"), "{error}");
}
