//! Whom a worker serves, and what it reads.

use tonic::transport::server::TcpIncoming;
use warpframe::cluster::Workers;
use warpframe::{Engine, ErrorKind};

use super::{ALL_SIZES, Cluster, Service, command, coordinator};
use crate::command::{outcome, warpframe};
use crate::common_checks::sample;
use crate::support::Db;

fn grouped(file: &str) -> String {
    format!("SELECT count(*) FROM (SELECT DISTINCT x0 FROM {file})")
}

#[test]
fn the_token_and_tls_hold_between_all_machines() {
    let (made, folder) =
        (rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(), tempfile::tempdir().unwrap());
    let [chain, key] = ["chain.pem", "key.pem"].map(|name| folder.path().join(name));
    std::fs::write(&chain, made.cert.pem()).and(std::fs::write(&key, made.signing_key.serialize_pem())).unwrap();
    let start = |()| {
        let mut worker = command("worker", folder.path(), "cpu");
        Service::start(worker.arg("--tls-cert").arg(&chain).arg("--tls-key").arg(&key).env("WARPFRAME_TOKEN", "s3cret"))
    };
    let cluster = Cluster { workers: [(); 2].map(start).into(), folder };
    let (query, secure) =
        (grouped(&cluster.write("t.parquet", &sample(500, 2, 2))), cluster.addresses().tls_ca(&chain));

    assert_eq!(coordinator(secure.clone().token("s3cret")).numbers(&query), [500.0]);
    assert!(cluster.have_all_logged("NetworkShuffleExec"));
    for stranger in [secure.clone(), secure.token("other")] {
        let error = coordinator(stranger).try_run(&query).unwrap_err();
        assert!(error.kind() == ErrorKind::Denied && error.to_string().contains("WARPFRAME_TOKEN"), "{error}");
    }
    assert!(coordinator(cluster.addresses().token("s3cret")).error(&query).contains("cannot be reached"));
    assert!(cluster.workers.iter().all(|worker| worker.has_logged("s3cret") == 0));

    let (status, _, refusal) = outcome(warpframe(&["worker", "--listen", "0.0.0.0:0"]).env_remove("WARPFRAME_TOKEN"));
    assert!(status == Some(1) && refusal.contains("needs a token"), "{refusal}");
}

#[test]
fn a_worker_reads_nothing_outside_its_root() {
    let (cluster, elsewhere) = (Cluster::on(&["cpu"]), Cluster::on(&[]));
    let (db, outside) = (cluster.db(), elsewhere.write("t.parquet", &sample(500, 2, 2)));
    let link = cluster.folder.path().join("link.parquet");
    std::os::unix::fs::symlink(outside.trim_matches('\''), &link).unwrap();
    for file in [outside, format!("'{}'", link.display())] {
        for statement in [grouped(&file), format!("TRAIN kmeans FROM {file}")] {
            let error = db.error(&statement);
            assert!(error.contains("outside a worker's --root"), "{error}");
        }
    }
}

#[test]
fn a_worker_of_another_version_is_refused_by_name() {
    let (cluster, runtime) = (Cluster::on(&["cpu"]), Db::cpu().runtime);
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, old) =
        (listener.local_addr().unwrap().to_string(), datafusion_distributed::Worker::default().with_version("0.0.1"));
    runtime.spawn(
        tonic::transport::Server::builder().serve_with_incoming(old.into_worker_server(), TcpIncoming::from(listener)),
    );
    let db = coordinator(Workers::new([&cluster.workers[0].address, &address]));
    let error = db.error(&grouped(&cluster.write("t.parquet", &sample(500, 2, 2))));
    assert!(error.contains(&format!("worker http://{address} is of version '0.0.1'")), "{error}");
}

#[test]
fn addresses_are_checked_at_once() {
    for (addresses, cause) in [
        (&["a:1", "http://a:1"][..], "named twice"),
        (&["https://a:1"], "needs --tls-ca"),
        (&["grpc://a:1/"], "must start with http://"),
        (&["user:secret@a:1"], "must be host:port"),
        (&[""], "must be host:port"),
        (&[], "needs a worker"),
    ] {
        let error =
            Engine::builder().workers(Workers::new(addresses.iter().copied())).build().err().unwrap().to_string();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
async fn a_server_sends_its_clients_work_on() {
    let cluster = Cluster::on(&["cpu"]);
    cluster.write("t.parquet", &sample(500, 2, 2));
    let server =
        Service::start(command("serve", cluster.folder.path(), "cpu").args(["--workers", &cluster.workers[0].address]));
    let mut client = crate::server::Client::of(&server.address).await;
    client.run(ALL_SIZES).await;
    assert_eq!(client.run(&grouped("'t.parquet'")).await, ["500"]);
    assert_eq!(client.run("TRAIN kmeans FROM 't.parquet'").await[3], "500");
    assert!(cluster.have_all_logged("HoldExec"));
}
