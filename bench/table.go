package main

import (
	"fmt"
	"io"
	"math"
	"reflect"
	"slices"
	"text/tabwriter"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// printTables shows the medians of each suite, and then every ratio against its target.
func printTables(out io.Writer, outcomes []outcome, quick bool) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	var ratios []measure.Ratio
	for _, outcome := range outcomes {
		fmt.Fprintf(table, "\n%s, in %.0f s\n", outcome.Suite, outcome.Seconds)
		figures := slices.Clone(outcome.Figures)
		for _, ratio := range outcome.Ratios {
			figures = append(figures, ratio.Over, ratio.Under)
		}
		for i, figure := range figures {
			if slices.ContainsFunc(figures[:i], func(shown measure.Figure) bool { return reflect.DeepEqual(shown, figure) }) {
				continue
			}
			fmt.Fprintf(table, "  %s\t%s %s\t%s\n", figure.Name, number(figure.Median), figure.Unit, figure.Label)
		}
		ratios = append(ratios, outcome.Ratios...)
	}
	if len(ratios) > 0 {
		fmt.Fprint(table, "\nKEY\tRATIO\tTARGET\tRESULT\n")
	}
	for _, ratio := range ratios {
		verdict := "MISSED"
		if quick {
			verdict = "none: a quick run measures nothing"
		} else if ratio.Met {
			verdict = "met"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", ratio.Key, number(ratio.Value), ratio.Target, verdict)
	}
	return table.Flush()
}

func number(value float64) string {
	if math.Abs(value) >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}
