"""The Gradio components of the page, and their layout."""

import gradio as gr

import refseg

SELECT_MODE, POSITIVE_MODE, NEGATIVE_MODE = "Select it", "This", "Not this"


class Layout:
    def __init__(self) -> None:
        gr.Markdown(
            "# refseg\nSelect anything in a video by describing it, by its sound, or with a click."
        )
        self.status = gr.HTML(elem_id="status")
        with gr.Column() as self.upload_panel:
            webcam_options = gr.WebcamOptions(mirror=False)
            self.video = gr.Video(
                label="Your video",
                webcam_options=webcam_options,
                include_audio=True,
                height=340,
                elem_id="video",
            )
            with gr.Row():
                self.sample_button = gr.Button("Try the sample", variant="primary")
                self.file_button = gr.UploadButton("Open a GIF or a photo")
        with gr.Column(visible=False) as self.workspace:
            self._add_prompt_row()
            with gr.Row():
                with gr.Column(scale=3, min_width=320):
                    self._add_viewer()
                with gr.Column(scale=2, min_width=320):
                    self._add_editing_controls()
                    self._add_export_controls()
        self.timer = gr.Timer(1, active=False)

    def _add_viewer(self) -> None:
        self.frame = gr.Image(
            show_label=False, interactive=False, format="jpeg", buttons=[], elem_id="frame"
        )
        with gr.Row(elem_id="deciding"):
            self.confirm_button = gr.Button("Go ahead", variant="primary", visible=False)
            self.cancel_button = gr.Button("Cancel", variant="stop", visible=False)
        self.slider = gr.Slider(0, 1, 0, step=1, label="Frame", buttons=[], elem_id="slider")
        self.timeline = gr.HTML(elem_id="timeline")
        self.alternatives = gr.Gallery(
            label="Not the one? Pick another",
            columns=7,
            height="auto",
            allow_preview=False,
            interactive=False,
            format="jpeg",
            buttons=[],
            visible=False,
            elem_id="alternatives",
        )
        self.explain_button = gr.Button("Why this answer?", size="sm", visible=False)
        self.explanation = gr.HTML(elem_id="explanation")

    def _add_prompt_row(self) -> None:
        with gr.Row(equal_height=True):
            self.text_prompt = gr.Textbox(
                label="What do you want to select?",
                placeholder="What do you want to select?",
                container=False,
                max_length=400,
                max_lines=1,
                scale=6,
                min_width=220,
            )
            self.submit_button = gr.Button("Find it", variant="primary", size="md", min_width=80)
            self.sound_button = gr.Button(
                "What is making the sound?", size="md", scale=2, min_width=260
            )

    def _add_editing_controls(self) -> None:
        with gr.Accordion("Say it instead", open=False):
            self.speech = gr.Audio(
                sources=["microphone", "upload"],
                type="filepath",
                show_label=False,
                editable=False,
                elem_id="speech",
            )
        self.click_mode = gr.Radio(
            [SELECT_MODE, POSITIVE_MODE, NEGATIVE_MODE],
            value=SELECT_MODE,
            label="A click on the image means",
            info="This and Not this correct the current object.",
        )
        self.track_selector = gr.Radio([], label="Current object", type="index", visible=False)
        with gr.Row(elem_id="steps"):
            self.undo_button, self.remove_button, self.check_button, self.close_button = (
                gr.Button(title, size="sm", min_width=140)
                for title in ("Undo", "Remove object", "Next frame to check", "Another video")
            )

    def _add_export_controls(self) -> None:
        with gr.Accordion("Save", open=True):
            with gr.Row(elem_id="exports"):
                self.export_buttons: dict[str | None, gr.Button] = {
                    name: gr.Button(export_format.title, size="sm", min_width=140)
                    for name, export_format in refseg.EXPORTS.items()
                }
                self.export_buttons[None] = gr.Button("Result, to reopen", size="sm", min_width=140)
                self.restore_button = gr.UploadButton("Reopen a result", size="sm", min_width=140)
            self.download = gr.File(
                label="Download",
                file_count="multiple",
                interactive=False,
                visible=False,
                elem_id="download",
            )
            with gr.Accordion("Edges of cut-outs and blurs", open=False):
                self.grow = gr.Slider(-20, 40, 0, step=1, label="Grow, in pixels")
                self.feather = gr.Slider(0, 40, 0, step=1, label="Feather, in pixels")
