// Package mpi reaches Open MPI at run time.
package mpi

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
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
	allReduce     = function("MPI_Allreduce")
	allGather     = function("MPI_Allgather")
	reduceScatter = function("MPI_Reduce_scatter_block")
	send          = function("MPI_Send")
	probe         = function("MPI_Iprobe")
	receive       = function("MPI_Recv")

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
	threadMultiple = 3
	inPlace        = 1
	anySource      = ^uintptr(0)
)

// Launched reports whether a launcher such as mpirun started this process.
func Launched() bool {
	return cmp.Or(os.Getenv("OMPI_COMM_WORLD_SIZE"), os.Getenv("PMIX_RANK"), os.Getenv("PMI_RANK")) != ""
}

// LocalRank numbers the processes on this computer.
func LocalRank() int {
	rank, _ := strconv.Atoi(cmp.Or(os.Getenv("OMPI_COMM_WORLD_LOCAL_RANK"), os.Getenv("SLURM_LOCALID"))) // 0 if it is not known
	return rank
}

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

func load() error {
	failures := []error{fmt.Errorf("an MPI launcher started this program, but Open MPI 3 or later cannot be loaded; "+
		"install it, or set %s to the path of its libmpi", pathVariable)}
	for _, path := range candidates() {
		err := bind(path)
		if err == nil {
			return nil
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

func bind(path string) error {
	lib, err := dynlib.Open(path)
	if err != nil {
		return err
	}
	for name, address := range handles {
		if *address, err = lib.Address(name); err != nil {
			return err
		}
	}
	return lib.Bind(funcs...)
}

//go:uintptrescapes
func call(f *dynlib.Func, args ...uintptr) error {
	status := f.Call(args...)
	if status == 0 {
		return nil
	}
	text, length := new([512]byte), new(int32)
	errorString.Call(uintptr(status), uintptr(unsafe.Pointer(text)), uintptr(unsafe.Pointer(length)))
	return fmt.Errorf("%s: %s", f.Name, bytes.TrimRight(text[:], "\x00"))
}

// Init starts MPI, for calls from any thread. Finalize must come from the thread that called Init.
func Init() (world Comm, err error) {
	if err := load(); err != nil {
		return world, err
	}
	var provided int32
	if err := call(initThread, 0, 0, threadMultiple, uintptr(unsafe.Pointer(&provided))); err != nil {
		return world, err
	}
	if provided < threadMultiple {
		return world, errors.New("this Open MPI was built without MPI_THREAD_MULTIPLE")
	}
	if err := call(setErrhandler, *commWorld, *errorsReturn); err != nil {
		return world, err
	}
	world, err = describe(*commWorld)
	if size := cmp.Or(os.Getenv("OMPI_COMM_WORLD_SIZE"), os.Getenv("PMI_SIZE")); err == nil && size != "" && size != strconv.Itoa(world.Size) {
		err = fmt.Errorf("the launcher started %s processes, and the MPI library sees %d; "+
			"use the mpirun of the same Open MPI, or set %s to the path of its libmpi", size, world.Size, pathVariable)
	}
	return world, err
}

// Finalize ends MPI.
func Finalize() error { return call(finalize) }

// Abort ends every process of the job, this one included.
func Abort() {
	abort.Call(*commWorld, 1)
	os.Exit(1)
}
