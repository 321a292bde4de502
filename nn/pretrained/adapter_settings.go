package pretrained

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"
)

// adapterSettings is the part of adapter_config.json that we follow.
type adapterSettings struct {
	Kind          string             `json:"peft_type"`
	Task          string             `json:"task_type"`
	Rank          int                `json:"r"`
	Alpha         float64            `json:"lora_alpha"`
	Dropout       float64            `json:"lora_dropout"`
	RootOfRank    bool               `json:"use_rslora"`
	Ranks         map[string]int     `json:"rank_pattern"`
	Alphas        map[string]float64 `json:"alpha_pattern"`
	Targets       selector           `json:"target_modules"`
	Excluded      selector           `json:"exclude_modules"`
	LayersAdapted oneOrMore[int]     `json:"layers_to_transform"`
	Bias          string             `json:"bias"`
	Start         json.RawMessage    `json:"init_lora_weights"`

	compiled map[string]*regexp2.Regexp
}

// knownAdapterSettings are those above, and those that change nothing in a trained adapter. peft keeps gaining others, and each is an error if it is set.
var knownAdapterSettings = []string{
	"peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
	"exclude_modules", "layers_to_transform", "bias", "init_lora_weights",
	"auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern",
	"megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config",
}

func parseAdapterSettings(config []byte) (*adapterSettings, error) {
	s := &adapterSettings{Rank: 8, Alpha: 8, Bias: "none", Start: []byte("true"), compiled: map[string]*regexp2.Regexp{}}
	var all map[string]json.RawMessage
	if err := cmp.Or(decodeConfig(config, &all), decodeConfig(config, s)); err != nil {
		return nil, err
	}
	switch {
	case s.Kind != "LORA":
		return nil, fmt.Errorf("peft_type is %q; want LORA", s.Kind)
	case s.Task != "" && s.Task != "CAUSAL_LM":
		return nil, fmt.Errorf("task_type is %q; want CAUSAL_LM", s.Task)
	case s.Bias != "none":
		return nil, fmt.Errorf("bias is %q, which is not supported; want none", s.Bias)
	case !slices.Contains([]string{"true", "false", `"gaussian"`, `"eva"`, `"orthogonal"`}, string(s.Start)):
		return nil, fmt.Errorf("init_lora_weights is %s, which changes the model's own weights; have peft convert the adapter to plain LoRA", s.Start)
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if !slices.Contains(knownAdapterSettings, name) && !isUnset(all[name]) {
			return nil, fmt.Errorf("%s is set, which is not supported", name)
		}
	}
	return s, checkLoRA(s.Rank, s.Alpha, s.Dropout)
}

func checkLoRA(rank int, alpha, dropout float64) error {
	if !(dropout >= 0 && dropout < 1) {
		return fmt.Errorf("the dropout is %v; want at least 0, and less than 1", dropout)
	}
	return cmp.Or(checkRange("the rank", rank, 1, 1<<16), checkRange("alpha", alpha, 0, 1e9))
}

// selector picks modules: in JSON, a list of the endings of their names, or a regular expression for a whole name.
type selector struct {
	endings []string
	pattern string
}

func (s *selector) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		return json.Unmarshal(data, &s.pattern)
	}
	return json.Unmarshal(data, &s.endings)
}

func endsIn(module string, endings ...string) bool {
	return slices.ContainsFunc(endings, func(ending string) bool { return module == ending || strings.HasSuffix(module, "."+ending) })
}

// matches takes a pattern in Python's syntax, which has look-ahead, for a whole name.
func (s *adapterSettings) matches(pattern, module string) (bool, error) {
	if s.compiled[pattern] == nil {
		compiled, err := regexp2.Compile(`\A(?:` + pattern + `)\z`)
		if err != nil {
			return false, err
		}
		compiled.MatchTimeout = time.Second
		s.compiled[pattern] = compiled
	}
	return s.compiled[pattern].MatchString(module)
}

func (s *adapterSettings) picks(which selector, module string) (bool, error) {
	if which.pattern == "" {
		return endsIn(module, which.endings...), nil
	}
	return s.matches(which.pattern, module)
}

var layerNumber = regexp.MustCompile(`\.(\d+)\.`)

func (s *adapterSettings) targets(module string) (bool, error) {
	excluded, err := s.picks(s.Excluded, module)
	switch {
	case excluded || err != nil:
		return false, err
	case strings.EqualFold(s.Targets.pattern, "all-linear") || slices.Contains(s.Targets.endings, module):
		return true, nil
	case s.Targets.pattern == "" && len(s.LayersAdapted) > 0:
		layer, err := strconv.Atoi(strings.Trim(layerNumber.FindString(module), "."))
		return err == nil && slices.Contains(s.LayersAdapted, layer) && endsIn(module, s.Targets.endings...), nil
	default:
		return s.picks(s.Targets, module)
	}
}

// forModule gives a rank of 0 for a module that is not adapted.
func (s *adapterSettings) forModule(module string) (rank int, scale float64, err error) {
	if targeted, err := s.targets(module); !targeted || err != nil {
		return 0, 0, err
	}
	rank, rankErr := patterned(s, "rank_pattern", s.Ranks, module, s.Rank)
	alpha, alphaErr := patterned(s, "alpha_pattern", s.Alphas, module, s.Alpha)
	if err := cmp.Or(rankErr, alphaErr, checkLoRA(rank, alpha, 0)); err != nil {
		return 0, 0, err
	}
	if s.RootOfRank {
		return rank, alpha / math.Sqrt(float64(rank)), nil
	}
	return rank, alpha / float64(rank), nil
}

// patterned finds a module's own rank or alpha. peft takes the first pattern that matches, but sorts them as it saves, so a choice would be a guess.
func patterned[T int | float64](s *adapterSettings, setting string, patterns map[string]T, module string, usual T) (T, error) {
	var found []T
	for _, pattern := range slices.Sorted(maps.Keys(patterns)) {
		matches, err := s.matches(`(.*\.)?(`+pattern+`)`, module)
		if err != nil {
			return 0, fmt.Errorf("%s: %w", setting, err)
		}
		if matches && !slices.Contains(found, patterns[pattern]) {
			found = append(found, patterns[pattern])
		}
	}
	if len(found) > 1 {
		return 0, fmt.Errorf("%s gives %s each of %v", setting, module, found)
	}
	return append(found, usual)[0], nil
}

// newAdapterConfig names each module in full, since an ending may also fit experts or a vision model.
func newAdapterConfig(source string, targets []projection, c AdapterConfig) ([]byte, error) {
	config := struct {
		Kind       string   `json:"peft_type"`
		Task       string   `json:"task_type"`
		Model      string   `json:"base_model_name_or_path"`
		Revision   string   `json:"revision,omitempty"`
		Rank       int      `json:"r"`
		Alpha      float64  `json:"lora_alpha"`
		Dropout    float64  `json:"lora_dropout"`
		Bias       string   `json:"bias"`
		Transposed bool     `json:"fan_in_fan_out"`
		Targets    []string `json:"target_modules"`
	}{Kind: "LORA", Task: "CAUSAL_LM", Model: source, Rank: c.Rank, Alpha: c.Alpha, Dropout: c.Dropout, Bias: "none", Transposed: targets[0].layer.Transposed}
	if _, err := os.Stat(source); err != nil {
		config.Model, config.Revision, _ = strings.Cut(source, "@")
	}
	for _, p := range targets {
		config.Targets = append(config.Targets, p.Name)
	}
	return encodeConfig(config)
}
