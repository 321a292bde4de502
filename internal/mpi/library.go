// Package mpi reaches Open MPI at run time.
package mpi

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
)

const pathVariable = "FUSEGRAD_MPI"

var (
	funcs   []*dynlib.Func
	handles = map[string]*uintptr{}
)

func function(name string) *dynlib.Func {
	f := &dynlib.Func{Name: name}
	funcs = append(funcs, f)
	return f
}

// collective is the two forms of one operation. The second takes a request as one more argument.
type collective struct{ blocking, start *dynlib.Func }

// handle is one of Open MPI's constants, which are the addresses of its variables.
func handle(name string) *uintptr {
	handles[name] = new(uintptr)
	return handles[name]
}

var (
	initThread    = function("MPI_Init_thread")
	finalize      = function("MPI_Finalize")
	abort         = function("MPI_Abort")
	errorString   = function("MPI_Error_string")
	setErrhandler = function("MPI_Comm_set_errhandler")
	commRank      = function("MPI_Comm_rank")
	commSize      = function("MPI_Comm_size")
	commSplit     = function("MPI_Comm_split")
	send          = function("MPI_Send")
	test          = function("MPI_Test")
	probe         = function("MPI_Iprobe")
	receive       = function("MPI_Recv")

	allReduce     = collective{function("MPI_Allreduce"), function("MPI_Iallreduce")}
	allGather     = collective{function("MPI_Allgather"), function("MPI_Iallgather")}
	reduceScatter = collective{function("MPI_Reduce_scatter_block"), function("MPI_Ireduce_scatter_block")}

	commWorld    = handle("ompi_mpi_comm_world")
	errorsReturn = handle("ompi_mpi_errors_return")
	opSum        = handle("ompi_mpi_op_sum")
	opMax        = handle("ompi_mpi_op_max")
	typeByte     = handle("ompi_mpi_byte")
	typeFloat    = handle("ompi_mpi_float")
	typeDouble   = handle("ompi_mpi_double")
)

// Constants of Open MPI's mpi.h.
const (
	threadFunneled = 1
	inPlace        = 1
	anySource      = ^uintptr(0)
)

// candidates lists what to try loading, that of the launcher first.
func candidates() (paths []string) {
	if path := os.Getenv(pathVariable); path != "" {
		return []string{path}
	}
	name := "libmpi.so.40"
	if runtime.GOOS == "darwin" {
		name = "libmpi.40.dylib"
	}
	if folder := os.Getenv("OMPI_LIBDIR_LOC"); folder != "" {
		paths = append(paths, filepath.Join(folder, name))
	}
	paths = append(paths, name)
	if launcher, err := exec.LookPath("mpirun"); err == nil {
		paths = append(paths, filepath.Join(filepath.Dir(launcher), "..", "lib", name))
	}
	return paths
}

// keepSignalHandlers stops UCX, which Open MPI may load, from taking SIGSEGV, SIGFPE, SIGHUP and others
// as it is loaded. Go needs its own handlers to turn a nil pointer into a panic, and for os/signal.
func keepSignalHandlers() (err error) {
	for name, value := range map[string]string{"UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0"} {
		if _, chosen := os.LookupEnv(name); !chosen {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return err
}

func load() (dynlib.Library, error) {
	failures := []error{fmt.Errorf("an MPI launcher started this program, but Open MPI 3 or later cannot be loaded; "+
		"install it, or set %s to the path of its libmpi", pathVariable)}
	for _, path := range candidates() {
		lib, err := dynlib.Open(path)
		if err == nil {
			err = bind(lib)
		}
		if err == nil {
			return lib, nil
		}
		failures = append(failures, err)
	}
	return dynlib.Library{}, errors.Join(failures...)
}

func bind(lib dynlib.Library) (err error) {
	for name, address := range handles {
		if *address, err = lib.Address(name); err != nil {
			return err
		}
	}
	return lib.Bind(funcs...)
}

// Init starts MPI, for calls from any goroutine. It is called once.
func Init() (world Comm, err error) {
	if err := keepSignalHandlers(); err != nil {
		return world, err
	}
	if _, err := load(); err != nil {
		return world, err
	}
	go serve()
	var provided int32
	if err := call(initThread, 0, 0, threadFunneled, uintptr(unsafe.Pointer(&provided))); err != nil {
		return world, err
	}
	if provided < threadFunneled {
		return world, errors.New("this Open MPI does not offer MPI_THREAD_FUNNELED")
	}
	if err := call(setErrhandler, *commWorld, *errorsReturn); err != nil {
		return world, err
	}
	if world, err = describe(*commWorld); err != nil {
		return world, err
	}
	return world, CheckWorld(world.Size)
}

// Finalize ends MPI.
func Finalize() error { return call(finalize) }

// Abort ends every process of the job, this one included.
func Abort() {
	_ = call(abort, *commWorld, 1) // it returns only if it fails
	os.Exit(1)
}
