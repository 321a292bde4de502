package jinja

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// caseFile is testdata/cases.json. The parity tests check its outputs against Python's Jinja.
type caseFile struct {
	Variables map[string]json.RawMessage
	Cases     [][2]string // a template and its output
}

func readCases(tb testing.TB) (c caseFile, variables map[string]Value) {
	tb.Helper()
	data, err := os.ReadFile("testdata/cases.json")
	require.NoError(tb, err)
	require.NoError(tb, json.Unmarshal(data, &c))
	variables = map[string]Value{}
	for name, text := range c.Variables {
		variables[name], err = FromJSON(text)
		require.NoError(tb, err)
	}
	return c, variables
}

func render(source string, variables map[string]Value) (Output, error) {
	template, err := Parse(source)
	if err != nil {
		return Output{}, err
	}
	return template.Render(variables, time.Date(2030, time.May, 1, 9, 5, 0, 0, time.UTC))
}

func TestTemplatesRenderAsInPython(t *testing.T) {
	c, variables := readCases(t)
	for _, pair := range c.Cases {
		got, err := render(pair[0], variables)
		if assert.NoError(t, err, pair[0]) {
			assert.Equal(t, pair[1], got.Text, pair[0])
		}
	}
	_, untouched := readCases(t)
	require.Equal(t, untouched, variables)
}

func TestTheDateIsTheCallers(t *testing.T) {
	got, err := render(`{{ strftime_now("%d %b %Y, %H:%M") }}`, nil)
	require.NoError(t, err)
	require.Equal(t, "01 May 2030, 09:05", got.Text)
}

func TestGenerationBlocksAreLocated(t *testing.T) {
	got, err := render("é{% generation %}ab{% endgeneration %}c{% generation %}d{% endgeneration %}", nil)
	require.NoError(t, err)
	require.Equal(t, Output{"éabcd", []Span{{2, 4}, {5, 6}}}, got)

	got, err = render("{% set x %}{% generation %}a{% endgeneration %}{% endset %}b{{ x }}", nil)
	require.NoError(t, err)
	require.Equal(t, Output{Text: "ba"}, got)
}

func TestFaultsAndLimitsAreErrors(t *testing.T) {
	for source, want := range map[string]string{
		"\n{{ raise_exception('no system role') }}": "line 2: no system role",
		"{{ 1 + }}":               "line 1",
		"{% if true %}":           "line 1",
		"{{ 1 // 0 }}":            "zero",
		"{{ missing.field }}":     "missing",
		"{{ 1 | no_such }}":       "no_such",
		"{% include 'a.txt' %}":   "include",
		"{% extends 'a.txt' %}":   "extends",
		"{% import 'a' as a %}":   "import",
		"{{ 'a' * 1000000000 }}":  "more than",
		"{{ [1] * 1000000000 }}":  "more than",
		"{{ range(1000000000) }}": "steps",
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}":                                             "deep",
		"{% for i in range(9000) %}{% for j in range(9000) %}{% endfor %}{% endfor %}":                "steps",
		"{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}": "more than",
		"{% set n = namespace() %}{% set n.self = n %}{{ n }}":                                        "",
		"{{ " + strings.Repeat("(", 5000) + "1" + strings.Repeat(")", 5000) + " }}":                   "deep",
		strings.Repeat("a", MaxSourceBytes+1):                                                         "limit",
	} {
		_, err := render(source, nil)
		assert.ErrorContains(t, err, want, "%.100s", source)
	}
}

func FuzzRender(f *testing.F) {
	c, variables := readCases(f)
	for _, pair := range c.Cases {
		f.Add(pair[0])
	}
	f.Fuzz(func(t *testing.T, source string) {
		got, err := render(source, variables)
		if err != nil {
			return
		}
		for _, span := range got.Generated {
			require.True(t, 0 <= span.From && span.From <= span.To && span.To <= len(got.Text), "%v", span)
		}
	})
}
