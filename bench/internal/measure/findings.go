package measure

import (
	"fmt"
	"math"
	"slices"
)

// Findings are what one suite recorded.
type Findings struct {
	Ratios  []Ratio  `json:"ratios,omitempty"`
	Figures []Figure `json:"figures,omitempty"`
}

// A Figure is one quantity, measured once in each run.
type Figure struct {
	Name string `json:"name"`
	Unit string `json:"unit"`
	// Label says what was not real, as Simulated does.
	Label string    `json:"label,omitempty"`
	Runs  []float64 `json:"runs"`
	// Median is filled in when the figure is recorded.
	Median float64 `json:"median"`
}

// Simulated labels a figure whose nodes have no VMs.
const Simulated = "simulated nodes"

func (f Figure) summed() Figure {
	f.Median = Median(f.Runs)
	return f
}

// A Ratio compares two figures.
type Ratio struct {
	Key    string  `json:"key"`
	Value  float64 `json:"value"`
	Target Target  `json:"target"`
	Met    bool    `json:"met"`
	Over   Figure  `json:"over"`
	Under  Figure  `json:"under"`
}

// A Target is a bound on a ratio.
type Target struct {
	Bound float64 `json:"bound"`
	Upper bool    `json:"upper"`
}

// AtLeast is met by bound or more.
func AtLeast(bound float64) Target { return Target{Bound: bound} }

// AtMost is met by bound or less.
func AtMost(bound float64) Target { return Target{Bound: bound, Upper: true} }

func (t Target) metBy(value float64) bool {
	if t.Upper {
		return value <= t.Bound
	}
	return value >= t.Bound
}

func (t Target) String() string {
	if t.Upper {
		return fmt.Sprint("at most ", t.Bound)
	}
	return fmt.Sprint("at least ", t.Bound)
}

// Check refuses findings that rest on nothing, which could otherwise pass for a met target.
func (f Findings) Check() error {
	figures := slices.Clone(f.Figures)
	for _, ratio := range f.Ratios {
		if ratio.Over.Median <= 0 || ratio.Under.Median <= 0 {
			return fmt.Errorf("%s compares %v with %v, and both must be above zero", ratio.Key, ratio.Over.Runs, ratio.Under.Runs)
		}
		figures = append(figures, ratio.Over, ratio.Under)
	}
	for _, figure := range figures {
		if len(figure.Runs) == 0 || slices.ContainsFunc(figure.Runs, func(v float64) bool { return math.IsNaN(v) || math.IsInf(v, 0) }) {
			return fmt.Errorf("%q was not measured: its runs are %v", figure.Name, figure.Runs)
		}
	}
	return nil
}
