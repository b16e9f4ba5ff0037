//! The CUDA driver, loaded at run time: one context for each device, streams and events.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::compile::Modules;
use super::memory::Spares;
use super::ring::Ring;
use crate::{Error, Result};

const OLDEST_DRIVER: i32 = 12_000;
const OLDEST_CAPABILITY: usize = 80;

/// Calls the driver and turns its status into a `Result`.
macro_rules! cuda {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::driver::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
pub(super) use cuda;

pub(super) fn check(call: &'static str, status: sys::CUresult) -> Result<()> {
    match status {
        sys::CUresult::CUDA_SUCCESS => Ok(()),
        status => {
            let failure = Error::Driver { call, status: format!("{status:?}") };
            // SAFETY: it takes no arguments. It fails only if the whole context has.
            let state = Context::is_any_open().then(|| unsafe { sys::cuCtxSynchronize() });
            if !matches!(state, None | Some(sys::CUresult::CUDA_SUCCESS | sys::CUresult::CUDA_ERROR_INVALID_CONTEXT)) {
                return Err(Error::Lost(FAULT.get_or_init(|| format!("{status:?} in {call}")).clone()));
            }
            Err(failure)
        }
    }
}

/// What broke the context, which no call can mend.
pub(super) static FAULT: OnceLock<String> = OnceLock::new();

/// A driver handle. The driver's calls are thread-safe, so these may cross threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Handle<T>(pub T);

// SAFETY: only opaque driver handles and pinned allocations are wrapped.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// What kernels need to know to size their grids.
#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    /// Ten times the major version plus the minor: 90 for an H100.
    pub capability: usize,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_memory: usize,
    pub total_memory: usize,
    /// What was free when the device was opened.
    pub free_memory: usize,
    pub driver_version: i32,
}

pub(super) struct Context {
    /// CUDA's number for the device.
    pub ordinal: usize,
    pub properties: Properties,
    /// Kernels and allocations share this stream, so a buffer is safe to drop at any time.
    pub stream: Stream,
    pub pool: Handle<sys::CUmemoryPool>,
    pub spares: Spares,
    pub modules: Modules,
    pub ring: Ring,
}

/// For each device, once it has been asked for: its context, or why it has none.
type Slot = OnceLock<Result<Context, String>>;
static CONTEXTS: OnceLock<Result<Vec<Slot>, String>> = OnceLock::new();

fn reason(error: Error) -> String {
    match error {
        Error::NoGpu(reason) => reason,
        other => other.to_string(),
    }
}

fn refuse<T>(reason: &str) -> Result<T> {
    Err(Error::NoGpu(reason.to_owned()))
}

impl Context {
    fn slots() -> Result<&'static [Slot]> {
        let slots =
            CONTEXTS.get_or_init(|| Ok((0..Context::start_driver().map_err(reason)?).map(|_| Slot::new()).collect()));
        slots.as_deref().map_err(|why| Error::NoGpu(why.clone()))
    }

    pub fn count() -> Result<usize> {
        Ok(Context::slots()?.len())
    }

    pub fn get(ordinal: usize) -> Result<&'static Context> {
        let Some(slot) = Context::slots()?.get(ordinal) else {
            return refuse(&format!(
                "there is no GPU {ordinal}; this machine has {}, numbered from 0",
                Context::count()?
            ));
        };
        slot.get_or_init(|| Context::open(ordinal).map_err(reason)).as_ref().map_err(|why| Error::NoGpu(why.clone()))
    }

    pub fn all_open() -> impl Iterator<Item = &'static Context> {
        CONTEXTS.get().into_iter().flatten().flatten().filter_map(|slot| slot.get()?.as_ref().ok())
    }

    pub fn is_any_open() -> bool {
        Context::all_open().next().is_some()
    }

    fn driver_version() -> Result<i32> {
        let mut version = 0;
        // SAFETY: the library is known to load, and the out-pointer is to a local.
        unsafe { cuda!(cuDriverGetVersion(&mut version)) }.map(|()| version)
    }

    /// Returns the number of devices.
    fn start_driver() -> Result<usize> {
        // SAFETY: both libraries are known to load before any call, and each out-pointer is to a
        // local of the type that the driver documents.
        unsafe {
            if !sys::is_culib_present() {
                return refuse("libcuda was not found; install the NVIDIA driver (525 or newer)");
            }
            if !cudarc::nvrtc::sys::is_culib_present() {
                return refuse(
                    "libnvrtc was not found; install NVRTC (the package cuda-nvrtc, or `pip \
                     install nvidia-cuda-nvrtc-cu12`) and add its lib folder to LD_LIBRARY_PATH",
                );
            }
            if Context::driver_version()? < OLDEST_DRIVER {
                return refuse("the NVIDIA driver is too old; install version 525 or newer");
            }
            cuda!(cuInit(0))?;
            let mut count = 0;
            cuda!(cuDeviceGetCount(&mut count)).map(|()| count as usize)
        }
    }

    fn open(ordinal: usize) -> Result<Context> {
        // SAFETY: the driver has been started, and each out-pointer is to a local of the type that it documents.
        unsafe {
            let mut device = 0;
            cuda!(cuDeviceGet(&mut device, ordinal as i32))?;
            let attribute = |which| {
                let mut value = 0;
                cuda!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as usize)
            };
            let capability = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            if capability < OLDEST_CAPABILITY {
                return refuse("the GPU's compute capability is below 8.0");
            }

            let mut context = null_mut();
            cuda!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            let stream = Stream::create(Handle(context))?;
            let (mut free_memory, mut total_memory) = (0, 0);
            cuda!(cuMemGetInfo_v2(&mut free_memory, &mut total_memory))?;

            // By default the pool returns its memory at every wait, and must map it again.
            let (mut pool, mut keep_everything) = (null_mut(), u64::MAX);
            cuda!(cuDeviceGetDefaultMemPool(&mut pool, device))?;
            cuda!(cuMemPoolSetAttribute(
                pool,
                sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut keep_everything).cast::<c_void>(),
            ))?;

            Ok(Context {
                ordinal,
                properties: Properties {
                    name: cudarc::driver::result::device::get_name(device).unwrap_or_default(),
                    capability,
                    multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
                    shared_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
                    total_memory,
                    free_memory,
                    driver_version: Context::driver_version()?,
                },
                stream,
                pool: Handle(pool),
                spares: Spares::default(),
                modules: Modules::default(),
                ring: Ring::default(),
            })
        }
    }
}

/// An ordered queue of device work. Streams last as long as the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stream {
    context: Handle<sys::CUcontext>,
    raw: Handle<sys::CUstream>,
}

impl Stream {
    fn create(context: Handle<sys::CUcontext>) -> Result<Stream> {
        let mut raw = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is retained for the life of the process.
        unsafe {
            cuda!(cuCtxSetCurrent(context.0))?;
            cuda!(cuStreamCreate(&mut raw, flags))?;
        }
        Ok(Stream { context, raw: Handle(raw) })
    }

    pub fn sibling(self) -> Result<Stream> {
        Stream::create(self.context)
    }

    /// The raw stream, with its context made current on this thread.
    pub fn bind(self) -> Result<sys::CUstream> {
        // SAFETY: the context is retained for the life of the process.
        unsafe { cuda!(cuCtxSetCurrent(self.context.0))? };
        Ok(self.raw.0)
    }

    pub fn wait(self) -> Result<()> {
        // SAFETY: streams are never destroyed.
        unsafe { cuda!(cuStreamSynchronize(self.bind()?)) }
    }
}

/// A place in a stream that the host can wait for. Events last as long as the process.
pub(super) struct Event(Handle<sys::CUevent>);

impl Event {
    pub fn new(stream: Stream) -> Result<Event> {
        stream.bind()?;
        let mut raw = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: a context is current.
        unsafe { cuda!(cuEventCreate(&mut raw, flags))? };
        Ok(Event(Handle(raw)))
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: neither handle is ever destroyed.
        unsafe { cuda!(cuEventRecord(self.0.0, stream.bind()?)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: events are never destroyed.
        unsafe { cuda!(cuEventSynchronize(self.0.0)) }
    }
}
