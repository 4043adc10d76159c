package main

import (
	"encoding/xml"
	"slices"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

func TestTheChartDrawsAMissToTheLeftOfItsTarget(t *testing.T) {
	type bar struct {
		X     int    `xml:"x,attr"`
		Width string `xml:"width,attr"`
	}
	var drawn struct {
		Bars []bar `xml:"rect"`
	}
	svg := chart([]measure.Ratio{
		{Value: 20, Target: measure.AtLeast(10), Met: true},
		{Value: 0.2, Target: measure.AtMost(0.1)},
		{Value: 0.001, Target: measure.AtMost(1), Met: true},
	})
	want := []bar{{0, "100%"}, {380, "70"}, {310, "70"}, {380, "140"}}
	if err := xml.Unmarshal([]byte(svg), &drawn); err != nil || !slices.Equal(drawn.Bars, want) {
		t.Errorf("the background and the bars are %v, %v; want %v", drawn.Bars, err, want)
	}
}
