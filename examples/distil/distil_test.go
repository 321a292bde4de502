package main

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAStudentGainsFromItsTeacher(t *testing.T) {
	losses, err := run(config{steps: 300}, io.Discard)
	require.NoError(t, err)
	teacher, alone, taught := losses[0], losses[1], losses[2]
	require.Less(t, teacher, taught)
	require.Less(t, taught, alone-0.2)

	_, err = run(config{steps: 1, beta: 2}, io.Discard)
	require.ErrorContains(t, err, "-beta is 2")
	_, err = run(config{steps: 1, text: "distil_test.go"}, io.Discard)
	require.ErrorContains(t, err, "words; want at least 1000")
}
