//! Clients who share a GPU, and a GPU that fails.

use std::process::Command;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use tonic::Code;
use warpframe::server::Options;
use warpframe::{DeviceChoice, Engine};

use super::{LINE, Served};
use crate::common_checks::sample;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn statements_queue_for_a_full_device() {
    const TRAIN: &str = "TRAIN kmeans(max_iter => 2, init => 'first') FROM t";
    let (alone, rows) =
        (Served::with(Engine::builder().device(DeviceChoice::Gpu), Options::default()).await, sample(20_000, 16, 2));
    alone.engine.register_batches("t", vec![rows.clone()]).unwrap();
    let peak: usize = alone.client().await.run(&format!("{TRAIN}; SHOW DEVICES")).await.pop().unwrap().parse().unwrap();

    let builder = Engine::builder().device(DeviceChoice::Gpu).device_memory_limit(peak * 3 / 2);
    let served = Served::with(builder, Options::default()).await;
    served.engine.register_batches("t", vec![rows]).unwrap();
    let reports = futures::future::join_all((0..6).map(async |_| served.client().await.run(TRAIN).await)).await;
    assert!(reports.iter().all(|report| report[6] == "gpu"));
    assert_eq!(served.client().await.run("DESCRIBE MODEL kmeans").await[3], "6");
}

/// Writes through a null pointer, in the context that the whole process shares.
fn break_the_device() {
    let source = r#"extern "C" __global__ void stray(int* nowhere) { *nowhere = 1; }"#;
    let context = CudaContext::new(0).unwrap();
    let kernel =
        context.load_module(cudarc::nvrtc::compile_ptx(source).unwrap()).unwrap().load_function("stray").unwrap();
    let stream = context.default_stream();
    // SAFETY: the fault stays on the device.
    let _ = unsafe { stream.launch_builder(&kernel).arg(&0u64).launch(LaunchConfig::for_num_elems(1)) };
    assert!(stream.synchronize().is_err());
    std::mem::forget((kernel, stream, context));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn the_server_outlives_a_device_fault() {
    // The other tests still need the device, so this one runs in a process of its own.
    if std::env::var_os("WARPFRAME_TEST_ALONE").is_none() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let output =
            alone.args(["--ignored", "outlives_a_device_fault"]).env("WARPFRAME_TEST_ALONE", "1").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains("1 passed"), "{printed}");
    }
    let served = Served::with(Engine::builder().device(DeviceChoice::Gpu), Options::default()).await;
    let mut client = served.client().await;
    assert_eq!(client.run(&format!("CACHE TABLE c AS SELECT 4 AS x; {LINE}")).await[6], "gpu");
    break_the_device();
    assert!(client.refused(LINE, Code::Internal).await.contains("the GPU has failed"));
    assert_eq!(client.run(LINE).await[6], "cpu");
    assert!(client.refused("FROM c", Code::Internal).await.contains("CACHE it again"));
    assert_eq!(
        client.run("CACHE TABLE c AS SELECT 4 AS x; SELECT round(prediction) FROM PREDICT(line, c)").await,
        ["9.0"]
    );
}

mod whole_machine {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs two GPUs"]
    async fn a_client_cannot_leave_the_servers_gpus() {
        let served = Served::with(Engine::builder().device(DeviceChoice::Gpu).devices([1]), Options::default()).await;
        let mut client = served.client().await;
        for devices in ["0", "0,1", "all"] {
            let refusal = client.refused(&format!("SET warpframe.devices = '{devices}'"), Code::PermissionDenied).await;
            assert!(refusal.contains("may name only the server's, 1"), "{refusal}");
        }
        assert_eq!(
            client.run("SET warpframe.devices = '1'; RESET warpframe.devices; SHOW warpframe.devices").await[1],
            "1"
        );
    }
}
