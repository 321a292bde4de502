package mpi

import (
	"fmt"
	"os"
	"strconv"
)

// noLibrary, as the value of pathVariable, makes each process a world of one, whatever started it.
const noLibrary = "none"

// firstNumber is the value of the first of some variables that holds a number, or 0.
func firstNumber(variables ...string) int {
	for _, name := range variables {
		if n, err := strconv.Atoi(os.Getenv(name)); err == nil {
			return n
		}
	}
	return 0
}

// Launched reports whether a launcher that MPI can talk to, such as mpirun, started this process.
func Launched() bool {
	return os.Getenv(pathVariable) != noLibrary && os.Getenv("OMPI_COMM_WORLD_SIZE")+os.Getenv("PMIX_RANK")+os.Getenv("PMI_RANK") != ""
}

// LocalRank numbers the processes on this computer. It is 0 if the launcher does not say.
func LocalRank() int { return firstNumber("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") }

// CheckWorld returns an error if the launcher started other processes than the size that this one sees.
func CheckWorld(size int) error {
	const remedy = "use the mpirun of the same Open MPI, or set " + pathVariable + " to the path of its libmpi"
	if os.Getenv(pathVariable) == noLibrary {
		return nil
	}
	// These come first: under mpirun, Slurm's variables count its daemons.
	if started := firstNumber("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"); Launched() && started > 0 {
		if started != size {
			return fmt.Errorf("the launcher started %d processes, and the MPI library sees %d; %s", started, size, remedy)
		}
		return nil
	}
	// SLURM_NTASKS would not do: a batch script has it too, and runs once.
	if tasks := max(firstNumber("SLURM_STEP_NUM_TASKS"), firstNumber("SLURM_PROCID")+1); tasks > size && size == 1 {
		return fmt.Errorf("srun started %d tasks, but MPI cannot reach the others, so each would run alone; "+
			"use srun --mpi=pmix or mpirun, or set %s=%s if they are meant to", tasks, pathVariable, noLibrary)
	}
	if rank := firstNumber("PMIX_RANK", "PMI_RANK"); rank >= size {
		return fmt.Errorf("the launcher started this process as rank %d, and the MPI library sees a world of %d; %s", rank, size, remedy)
	}
	return nil
}
