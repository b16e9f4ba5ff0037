//! Compiles CUDA source with NVRTC, keeps the result in memory and on disk, and launches it.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use cudarc::nvrtc::sys as nvrtc;
use parking_lot::Mutex;

use super::Gpu;
use super::disk_cache::DiskCache;
use super::driver::{Handle, cuda};
use crate::{Error, Result};

/// What a `.cu` file may `#include`, besides "generated.cuh".
const HEADERS: [(&str, &str); 19] = [
    ("special.cuh", include_str!("../program/codegen/special.cuh")),
    ("curves.cuh", include_str!("../program/codegen/curves.cuh")),
    ("list.cuh", include_str!("../column/list.cuh")),
    ("lists.cuh", include_str!("../program/codegen/lists.cuh")),
    ("text.cuh", include_str!("../column/text.cuh")),
    ("strings.cuh", include_str!("../program/codegen/strings.cuh")),
    ("decimals.cuh", include_str!("../program/codegen/decimals.cuh")),
    ("times.cuh", include_str!("../program/codegen/times.cuh")),
    ("keys.cuh", include_str!("../relational/keys.cuh")),
    ("test.cuh", include_str!("../program/forest/test.cuh")),
    ("rows.cuh", include_str!("../trees/gpu/rows.cuh")),
    ("common.cuh", include_str!("common.cuh")),
    ("cell.cuh", include_str!("../program/codegen/cell.cuh")),
    ("loader.cuh", include_str!("../program/loader.cuh")),
    ("fragment.cuh", include_str!("../passes/fragment.cuh")),
    ("metric.cuh", include_str!("../neighbours/metric.cuh")),
    ("sweep.cuh", include_str!("../neighbours/sweep.cuh")),
    ("powers.cuh", include_str!("../manifold/powers.cuh")),
    ("link.cuh", include_str!("../manifold/link.cuh")),
];
/// A kernel must ask for more than 48 KiB of shared memory, which counts its static arrays too.
const UNASKED_SHARED_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub file: &'static str,
    pub text: &'static str,
}

/// The `.cu` file of that name beside the calling file.
macro_rules! source {
    ($file:literal) => {
        $crate::gpu::Source { file: $file, text: include_str!($file) }
    };
}
pub(crate) use source;

type Module = Handle<sys::CUmodule>;
/// Each module has its own lock, so that a compilation holds up only those who need it.
type ModuleCell = Arc<Mutex<Option<Module>>>;

#[derive(Default)]
pub(super) struct Modules(Mutex<HashMap<(&'static str, String), ModuleCell>>);

#[derive(Clone, Copy)]
pub(crate) struct Kernel(Handle<sys::CUfunction>);

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Grid {
        Grid { blocks, threads, shared_bytes: 0 }
    }

    /// A thread for each item.
    pub fn each(items: usize) -> Grid {
        Grid::new(items.div_ceil(256), 256)
    }
}

impl Gpu {
    /// The kernel `name` of `source`, compiled with `generated` as "generated.cuh".
    pub(crate) fn kernel(&self, source: Source, generated: &str, name: &CStr) -> Result<Kernel> {
        self.stream.bind()?;
        let key = (source.file, generated.to_owned());
        let cell = Arc::clone(self.context.modules.0.lock().entry(key).or_default());
        let mut cell = cell.lock();
        let module = match *cell {
            Some(module) => module,
            None => *cell.insert(self.load_module(source, generated)?),
        };
        let mut function = null_mut();
        // SAFETY: modules are never unloaded.
        unsafe { cuda!(cuModuleGetFunction(&mut function, module.0, name.as_ptr()))? };
        Ok(Kernel(Handle(function)))
    }

    fn load_module(&self, source: Source, generated: &str) -> Result<Module> {
        let properties = self.properties();
        let architecture = format!("--gpu-architecture=sm_{}", properties.capability);
        // Fused multiply-adds would change SQL's results, so kernels spell out those they want.
        let options =
            [&architecture, "--std=c++17", "--fmad=false", "--device-int128", "--device-as-default-execution-space"];
        let identity = ((source.text, generated, HEADERS, options), (&properties.name, properties.driver_version));
        let key = blake3::hash(format!("{identity:?}").as_bytes());
        let cache = DiskCache::of_user();
        let code = match cache.as_ref().and_then(|cache| cache.load(&key)) {
            Some(code) => code,
            None => {
                let code =
                    compile(source, generated, &options).map_err(|log| Error::Compile { kernel: source.file, log })?;
                let _ = cache.map(|cache| cache.store(&key, &code));
                code
            }
        };
        let mut module = null_mut();
        // SAFETY: the code is NVRTC's own output, or has the checksum of it.
        unsafe { cuda!(cuModuleLoadData(&mut module, code.as_ptr().cast()))? };
        Ok(Handle(module))
    }

    /// How many blocks of this shape the whole device runs at once.
    pub(crate) fn resident_blocks(&self, kernel: Kernel, threads: usize, shared_bytes: usize) -> Result<usize> {
        self.allow_shared(kernel, shared_bytes)?;
        let mut blocks = 0;
        // SAFETY: kernels are never unloaded.
        unsafe {
            cuda!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, kernel.0.0, threads as i32, shared_bytes,))?;
        }
        Ok(blocks.max(1) as usize * self.properties().multiprocessors)
    }

    fn allow_shared(&self, kernel: Kernel, bytes: usize) -> Result<()> {
        use sys::CUfunction_attribute::{
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as LIMIT, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES as STATIC,
        };
        self.stream.bind()?;
        if bytes > UNASKED_SHARED_BYTES {
            // All that there is, so that no statement lowers the limit under another.
            let (all, mut taken) = (self.properties().shared_memory as i32, 0);
            // SAFETY: kernels are never unloaded.
            unsafe {
                cuda!(cuFuncGetAttribute(&mut taken, STATIC, kernel.0.0))?;
                cuda!(cuFuncSetAttribute(kernel.0.0, LIMIT, all - taken))?;
            }
        }
        Ok(())
    }

    /// Queues a kernel of fixed source with a thread for each of `count` items. That is its first parameter.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub(crate) unsafe fn for_each(&self, source: Source, name: &CStr, count: usize, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            self.launch(self.kernel(source, "", name)?, Grid::each(count), &[&[count as u64], arguments].concat())
        }
    }

    /// Queues a kernel. Every parameter is eight bytes wide, but the last may be a struct of several such words.
    ///
    /// # Safety
    /// `arguments` must be the kernel's, with addresses of live buffers as large as it expects.
    pub(crate) unsafe fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[u64]) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        let blocks =
            i32::try_from(grid.blocks).map_err(|_| Error::Internal(format!("a grid of {} blocks", grid.blocks)))?;
        self.allow_shared(kernel, grid.shared_bytes)?;
        let mut pointers: Vec<*mut c_void> =
            (arguments.iter()).map(|argument| std::ptr::from_ref(argument).cast_mut().cast()).collect();
        // SAFETY: the caller vouches for the arguments, which the driver copies during the call.
        unsafe {
            cuda!(cuLaunchKernel(
                kernel.0.0,
                blocks as u32,
                1,
                1,
                grid.threads as u32,
                1,
                1,
                grid.shared_bytes as u32,
                self.stream.bind()?,
                pointers.as_mut_ptr(),
                null_mut(),
            ))
        }
    }
}

struct CStrings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> CStrings {
        let terminate = |text| CString::new(text).expect("CUDA source has no NUL");
        let owned: Vec<CString> = texts.into_iter().map(terminate).collect();
        CStrings { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }
}

/// Compiles to machine code rather than PTX, which a driver older than NVRTC would reject.
fn compile(source: Source, generated: &str, options: &[&str]) -> Result<Vec<u8>, String> {
    let headers = || HEADERS.into_iter().chain([("generated.cuh", generated)]);
    let names = CStrings::new(headers().map(|header| header.0));
    let texts = CStrings::new(headers().map(|header| header.1));
    let main = CStrings::new([source.text, source.file]);
    let options = CStrings::new(options.iter().copied());
    let mut program = null_mut();
    // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC named.
    unsafe {
        let created = nvrtc::nvrtcCreateProgram(
            &mut program,
            main.pointers[0],
            main.pointers[1],
            names.pointers.len() as i32,
            texts.pointers.as_ptr(),
            names.pointers.as_ptr(),
        );
        created.result().map_err(|error| error.to_string())?;
        let count = options.pointers.len() as i32;
        let status = nvrtc::nvrtcCompileProgram(program, count, options.pointers.as_ptr());
        let mut size = 0;
        let outcome = if status.result().is_ok() {
            nvrtc::nvrtcGetCUBINSize(program, &mut size);
            let mut code = vec![0u8; size];
            let fetched = nvrtc::nvrtcGetCUBIN(program, code.as_mut_ptr().cast());
            fetched.result().map(|()| code).map_err(|e| e.to_string())
        } else {
            nvrtc::nvrtcGetProgramLogSize(program, &mut size);
            let mut log = vec![0u8; size];
            nvrtc::nvrtcGetProgramLog(program, log.as_mut_ptr().cast());
            log.pop();
            Err(format!("{status:?}\n{}", String::from_utf8_lossy(&log)))
        };
        nvrtc::nvrtcDestroyProgram(&mut program);
        outcome
    }
}
